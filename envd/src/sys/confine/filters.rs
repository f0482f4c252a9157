//! Landlock and seccomp. The namespaces hide things; these refuse them.

use std::collections::BTreeMap;
use std::error::Error;
use std::os::fd::OwnedFd;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, Scope, path_beneath_rules,
};
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::{Confinement, HOME};

type Fallible = Result<(), Box<dyn Error + Send + Sync>>;

/// A Session can always connect to the sockets that it has made itself.
pub(super) fn limit_files<'a>(
    confinement: &Confinement,
    own: impl Iterator<Item = &'a OwnedFd>,
) -> Fallible {
    let all = AccessFs::from_all(ABI::V3);
    let writable = confinement.writable();
    let with_services = confinement.writable().filter(|_| !confinement.is_offline());
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V2))?
        // Before these came, the read-only mounts refuse truncation, and the PID namespace signals.
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(all | AccessFs::ResolveUnix)?
        .scope(Scope::from_all(ABI::V6))?
        .create()?
        .add_rules(path_beneath_rules(["/"], AccessFs::from_read(ABI::V3)))?
        .add_rules(path_beneath_rules(writable.chain(["/tmp", "/dev", HOME].map(Path::new)), all))?
        .add_rules(path_beneath_rules(with_services, AccessFs::ResolveUnix))?
        .add_rules(
            own.map(|folder| Ok::<_, landlock::RulesetError>(PathBeneath::new(folder, all))),
        )?
        .restrict_self()?;
    Ok(())
}

/// From Linux 7.1, this leaves a Session that sees the machine's files only its own sockets.
pub(super) fn limit_sockets(runtime: &OwnedFd) -> Fallible {
    if !super::sockets::are_governed() {
        return Ok(());
    }
    // A layer that does not allow `Refer` forbids moving a file to another folder.
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::Refer | AccessFs::ResolveUnix)?
        .create()?
        .add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?
        .add_rule(PathBeneath::new(runtime, AccessFs::Refer))?
        // That would break sudo, and we still have the capability that does in its place.
        .no_new_privs(false)
        .restrict_self()?;
    Ok(())
}

/// From Linux 6.12, this keeps a command's `kill -1` from the worker.
pub(super) fn keep_signals_below() -> Fallible {
    // A layer that does not allow `Refer` forbids moving a file to another folder.
    Ruleset::default()
        .handle_access(AccessFs::Refer)?
        .scope(Scope::Signal)?
        .create()?
        .add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?
        .restrict_self()?;
    Ok(())
}

/// A refused call fails with `ENOSYS`, so that a library falls back to an older one.
pub(super) fn limit_system_calls(blocks_privilege_gain: bool) -> Fallible {
    const REFUSED: [c_long; 27] = [
        SYS_mount,
        SYS_umount2,
        SYS_pivot_root,
        SYS_open_tree,
        SYS_move_mount,
        SYS_fsopen,
        SYS_fsmount,
        SYS_fspick,
        SYS_mount_setattr,
        SYS_setns,
        SYS_clone3,
        SYS_open_by_handle_at,
        SYS_bpf,
        SYS_perf_event_open,
        SYS_userfaultfd,
        SYS_io_uring_setup,
        SYS_io_uring_enter,
        SYS_io_uring_register,
        SYS_keyctl,
        SYS_add_key,
        SYS_request_key,
        SYS_syslog,
        SYS_kexec_load,
        SYS_init_module,
        SYS_finit_module,
        SYS_delete_module,
        SYS_reboot,
    ];
    let first = |test, value: c_int| {
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, test, value.unsigned_abs().into())
    };
    // Without a capability, every other kind of namespace needs this one first.
    let new_user = SeccompRule::new(vec![first(
        SeccompCmpOp::MaskedEq(CLONE_NEWUSER as u64),
        CLONE_NEWUSER,
    )?])?;
    let unusual =
        [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].map(|family| first(SeccompCmpOp::Ne, family));
    let unusual = SeccompRule::new(unusual.into_iter().collect::<Result<_, _>>()?)?;
    let mut rules = BTreeMap::from(REFUSED.map(|call| (call, Vec::new())));
    for (call, rule) in [
        (SYS_clone, &new_user),
        (SYS_unshare, &new_user),
        (SYS_socket, &unusual),
        (SYS_socketpair, &unusual),
    ] {
        rules.insert(call, vec![rule.clone()]);
    }
    if cfg!(target_arch = "x86_64") {
        // The x32 interface has the same calls, with one more bit.
        rules.extend(rules.clone().into_keys().map(|call| (call | 1 << 30, Vec::new())));
    }
    let refusal = SeccompAction::Errno(ENOSYS.unsigned_abs());
    let filter: BpfProgram = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refusal,
        std::env::consts::ARCH.try_into()?,
    )?
    .try_into()?;
    if blocks_privilege_gain {
        return Ok(seccompiler::apply_filter(&filter)?);
    }
    // The library would set `no_new_privs`, and so break sudo.
    let program =
        sock_fprog { len: filter.len().try_into()?, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: the library's instructions have the kernel's layout, and the kernel only copies them.
    nix::errno::Errno::result(unsafe {
        prctl(PR_SET_SECCOMP, c_ulong::from(SECCOMP_MODE_FILTER), &raw const program)
    })?;
    Ok(())
}
