//! The daemon that is put in guests.

use std::fs::File;
use std::os::unix::fs::FileExt;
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

/// A linker puts the program headers and the notes first.
const HEAD_BYTES: u64 = 16 << 10;

static CHOSEN: OnceLock<PathBuf> = OnceLock::new();

pub(crate) struct Daemon {
    /// It tells this build from every other.
    pub(crate) hash: String,
    pub(crate) len: u64,
    path: PathBuf,
    /// Kept open, since an upgrade may put another at `path`.
    file: File,
    content: OnceCell<Bytes>,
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
    let daemon = Daemon::get().await?;
    daemon.content().await.map(|_| daemon.path.clone())
}

impl Daemon {
    /// It is found once for the life of this process.
    pub(crate) async fn get() -> Result<&'static Self> {
        static DAEMON: OnceCell<Daemon> = OnceCell::const_new();
        DAEMON.get_or_try_init(|| crate::blocking(Self::find)).await
    }

    /// What a copy is called.
    pub(crate) fn file_name(&self) -> String {
        format!("envd-{}", self.hash)
    }

    /// Only a guest that lacks it needs this.
    pub(crate) async fn content(&'static self) -> Result<Bytes> {
        let read = || self.read().map_err(|cause| unfit(&self.path, &cause));
        self.content.get_or_try_init(|| crate::blocking(read)).await.cloned()
    }

    fn read(&self) -> Result<Bytes, String> {
        let content = start_of(&self.file, u64::MAX)?;
        match memchr::memmem::find(&content, MARK) {
            Some(_) => Ok(content.into()),
            None => Err("it is another program of that name, as E2B's agent is".into()),
        }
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
        Self::open(&path).map_err(|cause| unfit(&path, &cause))
    }

    fn open(path: &Path) -> Result<Self, String> {
        let file = File::open(path).map_err(|cause| cause.to_string())?;
        let head = &*start_of(&file, HEAD_BYTES)?;
        let inspect = || {
            let header = FileHeader64::<Endianness>::parse(head)?;
            let endian = header.endian()?;
            let segments = header.program_headers(endian, head)?;
            let build_id = (segments.iter())
                .filter_map(|segment| segment.notes(endian, head).ok()?)
                .flat_map(|notes| notes.map_while(Result::ok))
                .find(|note| note.name() == b"GNU" && note.n_type(endian) == elf::NT_GNU_BUILD_ID);
            object::Result::Ok((
                header.e_machine(endian),
                segments.iter().any(|segment| segment.p_type(endian) == PT_INTERP),
                build_id.map(|note| note.desc()),
            ))
        };
        let (machine, is_dynamic, build_id) =
            inspect().map_err(|_| "it is not a 64-bit Linux program")?;
        let architecture =
            match (machine, is_dynamic) {
                (_, true) => return Err(
                    "it needs this machine's libraries; build it where static glibc is installed"
                        .into(),
                ),
                (EM_X86_64, _) => "x86_64",
                (EM_AARCH64, _) => "aarch64",
                (elf::EM_RISCV, _) => "riscv64",
                _ => return Err("it is for a processor that is not known here".into()),
            };
        let len = len_of(&file)?;
        // The linker has hashed it already. Stripping leaves that as it is, and changes the length.
        let hash = crate::sha256_hex(match build_id {
            Some(id) => [id, &len.to_le_bytes()].concat(),
            None => start_of(&file, u64::MAX)?,
        });
        let (hash, path, content) = (hash[..16].into(), path.into(), OnceCell::new());
        Ok(Self { hash, len, path, file, content, architecture })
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

fn len_of(file: &File) -> Result<u64, String> {
    file.metadata().map(|info| info.len()).map_err(|cause| cause.to_string())
}

fn start_of(file: &File, most: u64) -> Result<Vec<u8>, String> {
    let mut start = vec![0; len_of(file)?.min(most).try_into().map_err(|_| "it is too large")?];
    file.read_exact_at(&mut start, 0).map(|()| start).map_err(|cause| cause.to_string())
}

fn unfit(path: &Path, cause: &str) -> Error {
    Error::lacks(format_args!(
        "{path:?} cannot be put in a guest: {cause} ({VARIABLE} names another)"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(content: &[u8]) -> Result<Daemon, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, content).unwrap();
        Daemon::open(file.path())
    }

    #[test]
    fn each_build_has_a_name_of_its_own() {
        let name = |content: &[u8]| open(content).unwrap().hash;
        let mut built = std::fs::read(eip_testing::programs().join("envd")).unwrap();
        built.truncate(1 << 20);
        let first = name(&built);
        assert_eq!(name(&built), first);
        assert_ne!(name(&built[..1 << 19]), first);
        // The note of the build id, or else the last byte.
        let note = memchr::memmem::find(&built[..4096], b"\x03\0\0\0GNU\0");
        built[note.map_or((1 << 20) - 1, |at| at + 8)] ^= 1;
        assert_ne!(name(&built), first);
    }

    #[test]
    fn only_our_own_static_program_will_do() {
        let refusal = |content: Vec<u8>| open(&content).and_then(|it| it.read()).unwrap_err();
        assert!(refusal(b"#!/bin/sh".into()).contains("not a 64-bit"));
        assert!(refusal(std::fs::read("/bin/sh").unwrap()).contains("libraries"));
        // Its header alone, with no segments, is that of a static program.
        let mut header = std::fs::read("/bin/sh").unwrap()[..64].to_vec();
        header[56..58].fill(0);
        assert!(refusal(header).contains("another program"));
    }
}
