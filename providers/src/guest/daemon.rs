//! The daemon that is put in guests.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bytes::Bytes;
use object::elf::{EM_AARCH64, EM_X86_64, FileHeader64, PT_INTERP};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, elf};
use tokio::sync::OnceCell;

use crate::{Category, Error, Result};

const VARIABLE: &str = "EIP_GUEST_DAEMON";
/// Every build of our daemon holds this name for its folder. One for another processor cannot be asked.
const MARK: &[u8] = b".envd-resident-";

static CHOSEN: OnceLock<PathBuf> = OnceLock::new();

pub(super) struct Daemon {
    pub(super) content: Bytes,
    pub(super) hash: String,
    path: PathBuf,
    architecture: &'static str,
}

pub(crate) fn on_path(name: &str) -> Option<PathBuf> {
    let folders: Vec<_> = std::env::split_paths(&std::env::var_os("PATH")?).collect();
    folders
        .into_iter()
        .map(|folder| folder.join(name))
        .find(|path| path.is_absolute() && path.is_file())
}

/// Names the `envd` of this release, for a host that is a library in another's program, such as Python.
///
/// It is put in guests, unless `EIP_GUEST_DAEMON` names another. It also serves `local` and `direct-local`
/// as a child process, so that the program may fork. Only the first call counts.
pub fn use_daemon(envd: PathBuf) {
    CHOSEN.get_or_init(|| envd);
}

pub(crate) fn chosen_daemon() -> Option<&'static Path> {
    CHOSEN.get().map(PathBuf::as_path)
}

/// Finds the `envd` that would be put in a guest, and checks that it can run there.
pub async fn check_daemon() -> Result<PathBuf> {
    Ok(Daemon::get().await?.path.clone())
}

impl Daemon {
    /// It is read once for the life of this process.
    pub(super) async fn get() -> Result<&'static Self> {
        static DAEMON: OnceCell<Daemon> = OnceCell::const_new();
        DAEMON.get_or_try_init(|| crate::blocking(Self::find)).await
    }

    fn find() -> Result<Self> {
        // Cargo keeps tests and examples one folder below the programs.
        let beside = || {
            let own = std::env::current_exe().ok()?;
            let is_cargos = own.parent()?.ends_with("deps") || own.parent()?.ends_with("examples");
            Some(own.ancestors().nth(1 + usize::from(is_cargos))?.join("envd"))
                .filter(|path| path.is_file())
        };
        let named = std::env::var_os(VARIABLE).map(crate::settings::host_path).transpose()?;
        let named = named.or_else(|| CHOSEN.get().cloned());
        let path = (named.or_else(beside).or_else(|| on_path("envd"))).ok_or_else(|| {
            Error::lacks(format_args!("there is no `envd` to put in the guest; install it beside this program or on PATH, or set {VARIABLE}"))
        })?;
        let content = std::fs::read(&path).map_err(|cause| cause.to_string());
        content.and_then(|content| Self::new(path.clone(), content.into())).map_err(|cause| {
            Error::lacks(format_args!(
                "{path:?} cannot be put in a guest: {cause} ({VARIABLE} names another)"
            ))
        })
    }

    fn new(path: PathBuf, content: Bytes) -> Result<Self, String> {
        let inspect = || {
            let header = FileHeader64::<Endianness>::parse(&*content)?;
            let endian = header.endian()?;
            let segments = header.program_headers(endian, &*content)?;
            object::Result::Ok((
                header.e_machine(endian),
                segments.iter().any(|segment| segment.p_type(endian) == PT_INTERP),
            ))
        };
        let architecture =
            match inspect().map_err(|_| "it is not a 64-bit Linux program")? {
                (_, true) => return Err(
                    "it needs this machine's libraries; build it where static glibc is installed"
                        .into(),
                ),
                (EM_X86_64, _) => "x86_64",
                (EM_AARCH64, _) => "aarch64",
                (elf::EM_RISCV, _) => "riscv64",
                _ => return Err("it is for a processor that is not known here".into()),
            };
        if memchr::memmem::find(&content, MARK).is_none() {
            return Err("it is another program of that name, as E2B's agent is".into());
        }
        Ok(Self { hash: crate::sha256_hex(&content)[..16].into(), path, content, architecture })
    }

    pub(super) fn check_runs_on(&self, guest: &str) -> Result<()> {
        let guest = match guest {
            "amd64" => "x86_64",
            "arm64" => "aarch64",
            other => other,
        };
        if guest == self.architecture {
            return Ok(());
        }
        let why = format!(
            "the guest is {guest:.20}, and this `envd` is {}; build one with `cargo build --release -p eip-envd \
             --target {guest:.20}-unknown-linux-gnu`, and put its path in {VARIABLE}",
            self.architecture
        );
        Err(Error::new(Category::Unsupported, "provider_template_unsupported", why))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_static_program_will_do() {
        let refusal = |content: Vec<u8>| Daemon::new(PathBuf::new(), content.into()).err().unwrap();
        assert!(refusal(b"#!/bin/sh".into()).contains("not a 64-bit"));
        assert!(refusal(std::fs::read("/bin/sh").unwrap()).contains("libraries"));
        // Its header alone, with no segments, is that of a static program.
        let mut header = std::fs::read("/bin/sh").unwrap()[..64].to_vec();
        header[56..58].fill(0);
        assert!(refusal(header).contains("another program"));
    }
}
