//! Identity and capabilities.

use nix::sys::prctl::set_no_new_privs;
use nix::unistd::{Gid, setgid, setgroups, setuid};
use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities,
};

use super::Confinement;
use crate::Error;

/// What root needs for ordinary work, such as installing a package. None leads out of a namespace.
const ORDINARY: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::AUDIT_WRITE);

/// What keeps this process from starting a worker as another user, and from clearing up after it.
pub(crate) fn why_no_other_user() -> Option<&'static str> {
    const NEEDED: CapabilitySet = CapabilitySet::CHOWN
        .union(CapabilitySet::DAC_OVERRIDE)
        .union(CapabilitySet::KILL)
        .union(CapabilitySet::SETGID)
        .union(CapabilitySet::SETUID);
    if crate::sys::identity().uid != 0 {
        return Some("the daemon is not root");
    }
    (capabilities(None).is_ok_and(|own| !own.effective.contains(NEEDED)))
        .then_some("the daemon needs the capabilities CHOWN, DAC_OVERRIDE, KILL, SETGID and SETUID")
}

pub(super) fn change_identity(confinement: &Confinement) -> Result<(), Error> {
    if let Some(user) = &confinement.identity {
        let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
        (setgroups(&groups)
            .and_then(|()| setgid(user.gid.into()))
            .and_then(|()| setuid(user.uid.into())))
        .map_err(Error::during(format_args!("cannot become uid {}", user.uid)))?;
    }
    if confinement.blocks_privilege_gain {
        set_no_new_privs().map_err(Error::during("cannot block the gain of privilege"))?;
    }
    Ok(())
}

pub(super) fn give_up(confinement: &Confinement, is_privileged: bool) -> Result<(), Error> {
    const TASK: &str = "cannot drop capabilities";
    let kept = if is_privileged && confinement.grants.is_none() {
        ORDINARY
    } else {
        CapabilitySet::empty()
    };
    for capability in (0..64)
        .map(|bit| CapabilitySet::from_bits_retain(1 << bit))
        .filter(|&one| !kept.contains(one))
    {
        match remove_capability_from_bounding_set(capability) {
            // The kernel knows no more.
            Err(Errno::INVAL) => break,
            removed => removed.map_err(Error::during(TASK))?,
        }
    }
    change_identity(confinement)?;
    let kept = kept & capabilities(None).map_err(Error::during(TASK))?.permitted;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    set_capabilities(None, sets).map_err(Error::during(TASK))
}
