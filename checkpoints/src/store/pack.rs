//! A pack: objects end to end, and then their table. The store is made of packs, and so is all that is sent.
//!
//! ```text
//! object … │ table, in postcard │ the table's length, 8 bytes │ "eip pack" │ version, 1 byte
//! ```

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::listing::{Id, total};
use crate::{Overseer, damaged};

const MARK: &[u8; 8] = b"eip pack";
const VERSION: u8 = 1;
const FOOTER_BYTES: u64 = 17;
const MAX_TABLE_BYTES: u64 = 512 << 20;
const BUFFER_BYTES: u64 = 256 << 10;

#[derive(Default, Serialize, Deserialize)]
struct Table {
    /// In order, each with its length.
    objects: Vec<(Id, u64)>,
    /// What the pack is for.
    #[serde(with = "serde_bytes")]
    label: Vec<u8>,
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).expect("a vector has room, and each length is known")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|_| damaged("its list of files is damaged"))
}

pub(crate) struct Writer<W> {
    out: W,
    table: Table,
    pub(super) len: u64,
}

impl<W: Write> Writer<W> {
    pub(crate) fn new(out: W) -> Self {
        Self { out, table: Table::default(), len: 0 }
    }

    pub(crate) fn add(&mut self, id: Id, bytes: &[u8]) -> io::Result<()> {
        self.out.write_all(bytes).map(|()| self.count(id, bytes.len() as u64))
    }

    /// Adds up to `len` bytes, and gives the hash of those that there were.
    pub(crate) fn add_from(
        &mut self,
        source: impl Read,
        len: u64,
        overseer: &dyn Overseer,
    ) -> io::Result<Id> {
        let (id, len) = pump(source, len, &mut self.out, overseer)?;
        self.count(id, len);
        Ok(id)
    }

    /// For an object that `out` has already.
    pub(super) fn count(&mut self, id: Id, len: u64) {
        self.table.objects.push((id, len));
        self.len += len;
    }

    pub(crate) fn finish(mut self, label: Vec<u8>) -> io::Result<W> {
        let table = encode(&Table { label, ..self.table });
        let len = (table.len() as u64).to_le_bytes();
        self.out.write_all(&[&table[..], &len, MARK, &[VERSION]].concat())?;
        self.out.flush().map(|()| self.out)
    }
}

/// Copies up to `len` bytes, and gives the hash and the count of those that there were.
pub(crate) fn pump(
    source: impl Read,
    len: u64,
    out: &mut dyn Write,
    overseer: &dyn Overseer,
) -> io::Result<(Id, u64)> {
    let (mut source, mut hasher) = (source.take(len), Sha256::new());
    let mut buffer = vec![0; size(len.min(BUFFER_BYTES))];
    while let read @ 1.. = source.read(&mut buffer)? {
        overseer.proceed()?;
        hasher.update(&buffer[..read]);
        out.write_all(&buffer[..read])?;
        overseer.advance(read as u64);
    }
    Ok((Id(hasher.finalize().into()), len - source.limit()))
}

pub(crate) fn size(len: u64) -> usize {
    len.try_into().unwrap_or(usize::MAX)
}

/// What some packs hold. Of two copies of an object, the later counts.
#[derive(Default)]
pub(crate) struct Objects {
    pub(super) packs: Vec<Pack>,
    pub(super) spans: HashMap<Id, Span>,
}

pub(super) struct Pack {
    pub(super) home: Home,
    pub(super) len: u64,
}

pub(super) enum Home {
    /// A store may have more packs than a process has descriptors.
    At(PathBuf),
    Open(File),
}

#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) pack: usize,
    pub(super) offset: u64,
    pub(super) len: u64,
}

impl Objects {
    /// Opens a pack that was sent. Also gives its label.
    pub(crate) fn received(file: File) -> io::Result<(Self, Vec<u8>)> {
        let mut objects = Self::default();
        objects.add(Home::Open(file)).map(|label| (objects, label))
    }

    pub(super) fn add(&mut self, home: Home) -> io::Result<Vec<u8>> {
        let (Table { objects, label }, len) = read_table(&home.open()?)?;
        let (pack, mut offset) = (self.packs.len(), 0);
        self.spans.reserve(objects.len());
        for (id, len) in objects {
            self.spans.insert(id, Span { pack, offset, len });
            offset += len;
        }
        self.packs.push(Pack { home, len });
        Ok(label)
    }

    pub(crate) fn contains(&self, id: Id) -> bool {
        self.spans.contains_key(&id)
    }

    pub(crate) fn len_of(&self, id: Id) -> Option<u64> {
        self.spans.get(&id).map(|span| span.len)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.packs.iter().map(|pack| pack.len).sum()
    }

    /// An object's bytes, unchecked, and their count.
    pub(crate) fn open(&self, id: Id) -> io::Result<(impl Read + use<>, u64)> {
        let span = self.spans.get(&id).ok_or_else(|| damaged("its saved content is missing"))?;
        let file = self.packs[span.pack].home.open()?;
        Ok((Positioned { file, offset: span.offset }.take(span.len), span.len))
    }

    /// Fails, after the last byte, if they were not the object's.
    pub(crate) fn copy(
        &self,
        id: Id,
        out: &mut dyn Write,
        overseer: &dyn Overseer,
    ) -> io::Result<()> {
        let (source, len) = self.open(id)?;
        verify(id, pump(source, len, out, overseer)?.0)
    }

    /// An object that is known to have at most `most` bytes.
    pub(crate) fn read(&self, id: Id, most: u64) -> io::Result<Vec<u8>> {
        let (source, len) = self.open(id)?;
        let mut bytes = Vec::with_capacity(size(len.min(most)));
        source.take(most).read_to_end(&mut bytes)?;
        verify(id, Id::of(&bytes)).map(|()| bytes)
    }
}

pub(crate) fn verify(expected: Id, found: Id) -> io::Result<()> {
    if expected == found { Ok(()) } else { Err(damaged("its saved content is damaged")) }
}

impl Home {
    fn open(&self) -> io::Result<File> {
        match self {
            Self::At(path) => File::open(path),
            Self::Open(file) => file.try_clone(),
        }
    }
}

/// Reads without the file's own position, which its clones share.
struct Positioned {
    file: File,
    offset: u64,
}

impl Read for Positioned {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.offset).inspect(|&read| self.offset += read as u64)
    }
}

/// Also gives the length of the whole pack.
fn read_table(file: &File) -> io::Result<(Table, u64)> {
    let broken = || damaged("it is cut short or damaged, or was not made by eip");
    let len = file.metadata()?.len();
    let table_end = len.checked_sub(FOOTER_BYTES).ok_or_else(broken)?;
    let (mut table_len, mut mark) = ([0; 8], [0; 9]);
    file.read_exact_at(&mut table_len, table_end)?;
    file.read_exact_at(&mut mark, table_end + 8)?;
    match mark {
        [mark @ .., VERSION] if mark == *MARK => {}
        [mark @ .., version] if mark == *MARK => {
            return Err(damaged(format_args!("it has format {version}, which needs a later eip")));
        }
        _ => return Err(broken()),
    }
    let table_len = u64::from_le_bytes(table_len);
    let start = table_end.checked_sub(table_len).filter(|_| table_len <= MAX_TABLE_BYTES);
    let start = start.ok_or_else(broken)?;
    let mut table = vec![0; size(table_len)];
    file.read_exact_at(&mut table, start)?;
    let table: Table = decode(&table).map_err(|_| broken())?;
    let is_whole = total(table.objects.iter().map(|(_, len)| *len)) == start;
    if is_whole { Ok((table, len)) } else { Err(broken()) }
}
