//! Counters and locks that the daemon shares with its workers.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

const BYTES: usize = 4096;

/// A page of counters, which start at zero.
#[derive(Debug)]
pub(crate) struct Shared {
    file: OwnedFd,
    page: NonNull<[AtomicU64; BYTES / 8]>,
}

// SAFETY: the page is only ever reached as atomics.
unsafe impl Send for Shared {}
// SAFETY: likewise.
unsafe impl Sync for Shared {}

impl Shared {
    pub(crate) fn new() -> io::Result<Self> {
        let file = memfd_create("envd", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, BYTES as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Self::open(file)
    }

    pub(crate) fn open(file: OwnedFd) -> io::Result<Self> {
        if !fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            || fstat(&file)?.st_size.try_into() != Ok(BYTES)
        {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // SAFETY: the kernel chooses the address, and the seal keeps the file as long as the mapping.
        let page = unsafe {
            mmap(
                ptr::null_mut(),
                BYTES,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                &file,
                0,
            )
        }?;
        Ok(Self { file, page: NonNull::new(page.cast()).ok_or(io::ErrorKind::OutOfMemory)? })
    }

    /// Takes the lock with this number, unless another process has it. It ends with its process.
    pub(crate) fn try_lock(&self, number: u64) -> bool {
        !matches!(self.set_lock(number, libc::F_WRLCK), Err(Errno::EAGAIN | Errno::EACCES))
    }

    pub(crate) fn unlock(&self, number: u64) {
        _ = self.set_lock(number, libc::F_UNLCK);
    }

    fn set_lock(&self, number: u64, kind: i32) -> nix::Result<i32> {
        let l_type = kind.try_into().map_err(|_| Errno::EINVAL)?;
        let range = libc::flock {
            l_type,
            l_whence: 0,
            l_start: (number >> 2).cast_signed(),
            l_len: 1,
            l_pid: 0,
        };
        fcntl(&self.file, FcntlArg::F_SETLK(&range))
    }
}

impl Deref for Shared {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: it is aligned, mapped until the drop, and any bits are valid.
        unsafe { self.page.as_ref() }
    }
}

impl AsFd for Shared {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: no reference to the page outlives `self`.
        _ = unsafe { munmap(self.page.as_ptr().cast(), BYTES) };
    }
}
