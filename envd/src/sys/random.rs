//! Unpredictable bytes and names.

use std::path::{Path, PathBuf};

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel supplies random bytes");
    bytes
}

/// 128 unpredictable bits, in hexadecimal.
pub(crate) fn random_name() -> String {
    format!("{:032x}", u128::from_ne_bytes(random()))
}

/// A name for something that is being made in `folder`.
pub(crate) fn hidden_name_in(folder: &Path) -> PathBuf {
    folder.join(format!("{}{}", eip_files::HIDDEN_PREFIX, random_name()))
}
