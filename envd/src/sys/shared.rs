//! Counters that the daemon shares with its workers.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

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
