//! The paths in Git's index, versions 2 to 4, as gitformat-index(5) defines it.

use std::io::{self, BufRead, ErrorKind, Read};

/// The bytes of an entry before its object's name: times, ids, mode and size.
const STAT_BYTES: usize = 40;
const HAS_MORE_FLAGS: u16 = 0x4000;
const MAX_PATH_BYTES: u64 = 64 << 10;

/// What a split index says of the shared one that holds most of its paths.
pub(super) struct Shared {
    pub(super) file_name: String,
    /// A compressed bitmap of the positions there that no longer count.
    deleted: Vec<u64>,
}

/// Hands each path to `take`, in order. In a split index, one that replaces a shared entry is empty.
pub(super) fn read_paths(
    mut index: impl BufRead,
    hash_len: usize,
    mut take: impl FnMut(&[u8]),
) -> io::Result<Option<Shared>> {
    let signature = array(&mut index)?;
    let version = u32::from_be_bytes(array(&mut index)?);
    if signature != *b"DIRC" || !(2..=4).contains(&version) {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut path = Vec::new();
    for _ in 0..u32::from_be_bytes(array(&mut index)?) {
        skip(&mut index, STAT_BYTES + hash_len)?;
        let flags = u16::from_be_bytes(array(&mut index)?);
        let more_flags = if flags & HAS_MORE_FLAGS == 0 { 0 } else { 2 };
        skip(&mut index, more_flags)?;
        // Version 4 spells only what differs from the path before, and pads nothing.
        let dropped = if version == 4 { varint(&mut index)? } else { path.len() };
        path.truncate(path.len().saturating_sub(dropped));
        (&mut index).take(MAX_PATH_BYTES - path.len() as u64).read_until(0, &mut path)?;
        if path.pop() != Some(0) {
            return Err(ErrorKind::InvalidData.into());
        }
        if version < 4 {
            let len = STAT_BYTES + hash_len + 2 + more_flags + path.len() + 1;
            skip(&mut index, len.next_multiple_of(8) - len)?;
        }
        take(&path);
    }
    // Extensions follow, and then a checksum, which reads as one that is cut short.
    while let Ok(signature) = array(&mut index) {
        let Ok(len) = array(&mut index).map(u32::from_be_bytes) else { break };
        let mut extension = (&mut index).take(len.into());
        if signature == *b"link" {
            return Shared::read(extension, hash_len).map(Some);
        }
        io::copy(&mut extension, &mut io::sink())?;
    }
    Ok(None)
}

impl Shared {
    fn read(mut extension: impl BufRead, hash_len: usize) -> io::Result<Self> {
        let mut file_name = String::from("sharedindex.");
        for _ in 0..hash_len {
            let [byte] = array(&mut extension)?;
            file_name += &format!("{byte:02x}");
        }
        let mut deleted = Vec::new();
        if let Ok(_bits) = array::<4>(&mut extension) {
            for _ in 0..u32::from_be_bytes(array(&mut extension)?) {
                deleted.push(u64::from_be_bytes(array(&mut extension)?));
            }
        }
        Ok(Self { file_name, deleted })
    }

    /// Whether each entry of the shared index is deleted. The bitmap may end before they do.
    pub(super) fn deletions(&self) -> impl Iterator<Item = bool> {
        // A marker stands for a run of equal words, and counts the plain words that follow it.
        let mut words = &self.deleted[..];
        let stretches = std::iter::from_fn(move || {
            let marker = *words.split_off_first()?;
            let run = (0..(marker >> 1 & 0xffff_ffff) * 64).map(move |_| marker & 1 == 1);
            let plain = words.split_off(..usize::try_from(marker >> 33).ok()?)?;
            let bits = |&word: &u64| (0..64).map(move |bit| word >> bit & 1 == 1);
            Some(run.chain(plain.iter().flat_map(bits)))
        });
        stretches.flatten()
    }
}

fn array<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).map(|()| bytes)
}

fn skip(source: &mut impl Read, len: usize) -> io::Result<()> {
    source.read_exact(&mut [0; 128][..len])
}

fn varint(source: &mut impl Read) -> io::Result<usize> {
    let mut value = 0_usize;
    loop {
        let [byte] = array(source)?;
        value = value.saturating_mul(128).saturating_add(usize::from(byte & 127));
        if byte < 128 {
            return Ok(value);
        }
        value = value.saturating_add(1);
    }
}
