//! New objects, on their way into a store. Until it takes them, they are in drafts that a failure removes.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Seek};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::pack::{Objects, Writer, pump};
use super::pages::{self, Row};
use super::{DRAFT, Store};
use crate::listing::Id;
use crate::{Overseer, size_in_words};

/// A larger object has a pack to itself, which may share its blocks with the file, and is never rewritten.
pub(crate) const MAX_SMALL_BYTES: u64 = 4 << 20;
pub(super) const MAX_PACK_BYTES: u64 = 64 << 20;
/// A store leaves this much of its disk free, or a twentieth if that is less.
const RESERVE_BYTES: u64 = 256 << 20;

pub(crate) struct Intake<'a> {
    store: &'a Store,
    overseer: &'a dyn Overseer,
    /// How many more bytes the disk may be given.
    room: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    taken: HashSet<Id>,
    open: Option<(Draft, Writer<BufWriter<File>>)>,
    full: Vec<Draft>,
}

/// A file that is removed on drop, unless it has been renamed.
pub(crate) struct Draft(pub(super) PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        // What stays is removed when the store is next opened.
        _ = fs::remove_file(&self.0);
    }
}

/// Whether a copy that the store has already is believed, or read to see that it is sound.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Care {
    Trust,
    Check,
}

impl<'a> Intake<'a> {
    pub(crate) fn new(store: &'a Store, overseer: &'a dyn Overseer) -> Self {
        Self { store, overseer, room: u64::MAX.into(), state: Mutex::default() }
    }

    /// So that a disk that checkpoints have filled still has room to restore one, or to delete one.
    pub(crate) fn leave_a_reserve(&self) {
        // Some filesystems do not tell their size.
        if let Some(disk) =
            rustix::fs::statvfs(&self.store.folder).ok().filter(|it| it.f_blocks > 0)
        {
            let [free, all] =
                [disk.f_bavail, disk.f_blocks].map(|it| it.saturating_mul(disk.f_frsize));
            self.room.store(free.saturating_sub(RESERVE_BYTES.min(all / 20)), Relaxed);
        }
    }

    pub(crate) fn has(&self, id: Id, care: Care) -> bool {
        let objects = &self.store.objects;
        let is_sound = || objects.copy(id, &mut io::sink(), &Quietly(self.overseer)).is_ok();
        objects.contains(id) && (care == Care::Trust || is_sound())
            || self.state.lock().taken.contains(&id)
    }

    pub(crate) fn put(&self, id: Id, bytes: &[u8], care: Care) -> io::Result<()> {
        if self.has(id, care) { Ok(()) } else { self.append(id, bytes) }
    }

    /// Gives the hash of the list's root.
    pub(crate) fn put_list(&self, rows: &[impl Row], care: Care) -> io::Result<Id> {
        pages::write(rows, |id, bytes| self.put(id, bytes, care))
    }

    /// Takes a small object, even if the store has it.
    pub(super) fn append(&self, id: Id, bytes: &[u8]) -> io::Result<()> {
        self.make_room(bytes.len() as u64)?;
        let mut state = self.state.lock();
        let (draft, mut pack) = match state.open.take() {
            Some(open) => open,
            None => {
                let (draft, file) = self.draft()?;
                (draft, Writer::new(BufWriter::with_capacity(256 << 10, file)))
            }
        };
        if state.taken.insert(id) {
            pack.add(id, bytes)?;
        }
        if pack.len < MAX_PACK_BYTES {
            state.open = Some((draft, pack));
        } else {
            pack.finish(Vec::new())?;
            state.full.push(draft);
        }
        Ok(())
    }

    /// Takes the first `len` bytes of a file. The hash is that of the copy, which cannot change.
    pub(crate) fn put_large(&self, source: &File, len: u64, care: Care) -> io::Result<Id> {
        self.make_room(len)?;
        let (draft, mut copy) = self.draft()?;
        let mut left = len;
        // Between two files this is `copy_file_range`, which shares blocks where it can.
        while let copied @ 1.. = io::copy(&mut source.take(left.min(MAX_PACK_BYTES)), &mut copy)? {
            self.overseer.proceed()?;
            left -= copied;
        }
        copy.rewind()?;
        let (id, len) = pump(&copy, len, &mut io::sink(), self.overseer)?;
        if !self.has(id, care) {
            let mut pack = Writer::new(copy);
            pack.count(id, len);
            self.keep(id, draft, pack)?;
        }
        Ok(id)
    }

    /// Takes an object from a pack that was sent.
    pub(crate) fn put_from(&self, sent: &Objects, id: Id) -> io::Result<()> {
        if self.has(id, Care::Check) {
            self.overseer.advance(sent.len_of(id).unwrap_or(0));
            return Ok(());
        }
        let (source, len) = sent.open(id)?;
        if len <= MAX_SMALL_BYTES {
            self.overseer.advance(len);
            return self.append(id, &sent.read(id, len)?);
        }
        self.make_room(len)?;
        let (draft, file) = self.draft()?;
        let mut pack = Writer::new(file);
        super::pack::verify(id, pack.add_from(source, len, self.overseer)?)?;
        self.keep(id, draft, pack)
    }

    /// Gives the packs, for [`Store::take`].
    pub(crate) fn finish(self) -> io::Result<Vec<Draft>> {
        let State { open, mut full, .. } = self.state.into_inner();
        if let Some((draft, pack)) = open {
            pack.finish(Vec::new())?;
            full.push(draft);
        }
        Ok(full)
    }

    fn keep(&self, id: Id, draft: Draft, pack: Writer<File>) -> io::Result<()> {
        pack.finish(Vec::new())?;
        let mut state = self.state.lock();
        if state.taken.insert(id) {
            state.full.push(draft);
        }
        Ok(())
    }

    fn draft(&self) -> io::Result<(Draft, File)> {
        let number = self.store.next_pack.fetch_add(1, Relaxed);
        let path = self.store.folder.join(format!("{number}.{DRAFT}"));
        File::create_new(&path).map(|file| (Draft(path), file))
    }

    fn make_room(&self, len: u64) -> io::Result<()> {
        let taken = self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(len));
        taken.map(drop).map_err(|_| {
            let why = format!(
                "the disk of its checkpoints is nearly full, and they take {} of it; free some space, \
                 delete checkpoints, or exclude what is large",
                size_in_words(self.store.objects.bytes()),
            );
            io::Error::new(ErrorKind::StorageFull, why)
        })
    }
}

/// Can be stopped, and reports no progress.
struct Quietly<'a>(&'a dyn Overseer);

impl eip_files::Caller for Quietly<'_> {
    fn proceed(&self) -> io::Result<()> {
        self.0.proceed()
    }

    fn spare_file(&self) -> io::Result<File> {
        self.0.spare_file()
    }
}

impl Overseer for Quietly<'_> {}
