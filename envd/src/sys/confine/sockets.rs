//! The host's Unix sockets, on a kernel whose Landlock cannot keep a Session from them.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::Confinement;
use super::guards::survey;
use crate::Error;

/// The Landlock of Linux 6.12.
const SCOPES_ABSTRACT_SOCKETS: i64 = 6;
/// The Landlock of Linux 7.1.
const GOVERNS_SOCKET_FILES: i64 = 9;

pub(super) fn are_governed() -> bool {
    landlock_version() >= GOVERNS_SOCKET_FILES
}

/// The socket files that must be hidden. The caller must still be in the host's network namespace.
pub(super) fn to_hide(confinement: &Confinement) -> Result<Vec<PathBuf>, Error> {
    if are_governed() {
        return Ok(Vec::new());
    }
    let table =
        fs::read("/proc/net/unix").map_err(Error::during("cannot list the host's sockets"))?;
    let reaches_abstract =
        !confinement.denies_network && landlock_version() < SCOPES_ABSTRACT_SOCKETS;
    let mut found = Vec::new();
    for address in services(&table) {
        if !address.starts_with(b"@") {
            found.extend(Path::new(OsStr::from_bytes(address)).canonicalize());
        } else if reaches_abstract {
            return Err(Error(format!(
                "before Linux 6.12, a sandbox that has the network can reach the host's abstract \
                 sockets, such as {:?}; deny or control the network (`envd --egress-mode`), or use a later kernel",
                String::from_utf8_lossy(address)
            )));
        }
    }
    // The table lacks what was bound by a relative path, or in another container.
    let folders = match &confinement.grants {
        Some(grants) => (grants.iter())
            .filter(|grant| !grant.is_writable || confinement.is_offline())
            .map(|grant| &*grant.path)
            .collect(),
        None => vec![Path::new("/run"), &confinement.working_directory],
    };
    for folder in folders.into_iter().filter(|folder| folder.parent().is_some()) {
        survey(folder, |entry, kind| {
            found.extend(kind.is_socket().then(|| entry.path()));
            true
        });
    }
    let is_granted = |path: &Path| {
        !confinement.is_offline() && confinement.writable().any(|grant| path.starts_with(grant))
    };
    let is_socket = |path: &Path| path.metadata().is_ok_and(|it| it.file_type().is_socket());
    found.retain(|path| is_socket(path) && !is_granted(path));
    Ok(found)
}

/// The addresses in `/proc/net/unix` that a stranger can connect or send to.
fn services(table: &[u8]) -> impl Iterator<Item = &[u8]> {
    const LISTENS: &[u8] = b"00010000";
    const DATAGRAM: &[u8] = b"0002";
    table.split(|&byte| byte == b'\n').filter_map(|mut rest| {
        let [_, _, _, flags, kind, _, _] = std::array::from_fn(|_| {
            let mut parts = rest.trim_ascii_start().splitn(2, |&byte| byte == b' ');
            let field = parts.next().unwrap_or_default();
            rest = parts.next().unwrap_or_default();
            field
        });
        Some(rest).filter(|address| !address.is_empty() && (flags == LISTENS || kind == DATAGRAM))
    })
}

/// Negative without Landlock.
fn landlock_version() -> i64 {
    const VERSION: u32 = 1;
    // SAFETY: with this flag, the kernel reads no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, VERSION) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_service_is_a_listener_or_a_datagram_socket_with_an_address() {
        let table = b"Num       RefCount Protocol Flags    Type St Inode Path
0000000000000000: 00000002 00000000 00010000 0001 01   812 /run/two words
0000000000000000: 00000003 00000000 00000000 0001 03 20417 @client
0000000000000000: 00000002 00000000 00000000 0002 01 20418 @log
0000000000000000: 00000002 00000000 00000000 0002 01 20419
";
        assert!(super::services(table).eq([&b"/run/two words"[..], b"@log"]));
    }
}
