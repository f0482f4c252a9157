//! A secret that came in a variable.

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// Takes a variable's value, and leaves it nowhere that a command could read it.
///
/// Unsetting is not enough: `/proc/PID/environ` shows the bytes that the process started with, so those
/// are overwritten. The process also stops being one whose memory its own user may read.
///
/// It is for the start of the program, before there is another thread. An empty value counts as none.
pub(crate) fn take_secret_variable(name: &CStr) -> Option<OsString> {
    // SAFETY: `name` ends with NUL, and no other thread changes the environment.
    let start = unsafe { libc::getenv(name.as_ptr()) };
    if start.is_null() {
        return None;
    }
    // SAFETY: `getenv` gave a string that ends with NUL. It is copied before it is changed.
    let value = OsStr::from_bytes(unsafe { CStr::from_ptr(start) }.to_bytes()).to_owned();
    if value.is_empty() {
        return None;
    }
    // SAFETY: the string has that length, is in writable memory, and no other thread reads it.
    unsafe { start.write_bytes(0, value.len()) };
    if let Err(cause) = nix::sys::prctl::set_dumpable(false) {
        tracing::warn!(%cause, "commands of this user may be able to read the daemon's memory");
    }
    Some(value)
}
