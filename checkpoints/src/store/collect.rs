//! Keeping a store within its budget.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};

use super::intake::MAX_PACK_BYTES;
use super::pack::{Home, Span, decode};
use super::{Intake, MAX_SMALL_BYTES, Store, pages};
use crate::listing::{Entry, Id};
use crate::{Overseer, is_damage, size_in_words};

const MAX_UNNAMED: usize = 1000;
/// Packs below this size are merged, once there are many.
const SLIGHT_BYTES: u64 = 1 << 20;
const MAX_SLIGHT_PACKS: usize = 128;

/// The objects that are still wanted.
#[derive(Default)]
struct Marks {
    wanted: HashSet<Id>,
    bytes: u64,
    /// The groups and pages whose files are among those.
    opened: HashSet<Id>,
}

impl Store {
    /// Writes the catalog, with as many checkpoints as fit. Those with a name stay, and so do the `spared`.
    /// Gives how many went. If too few can go, it fails, and the catalog stays as it was.
    pub(crate) fn commit(&mut self, spared: &[u64], overseer: &dyn Overseer) -> io::Result<u64> {
        let unnamed = self.catalog.checkpoints.iter().filter(|it| it.name.is_none()).count();
        let slight = self.objects.packs.iter().filter(|pack| pack.len < SLIGHT_BYTES).count();
        let is_full = self.objects.bytes() > self.budget || unnamed > MAX_UNNAMED;
        let evicted = if is_full && !spared.is_empty() { self.evict(spared) } else { Ok(0) };
        match (&evicted, self.written.clone()) {
            (Ok(_), _) => self.write_catalog()?,
            (Err(_), Some(written)) => self.catalog = written,
            (Err(_), None) => self.catalog.checkpoints.clear(),
        }
        if is_full && !spared.is_empty() || slight > MAX_SLIGHT_PACKS {
            // What is unwanted stays for the next time.
            _ = self.sweep(8, overseer).inspect_err(|cause| tracing::debug!(%cause, "no sweep"));
            self.load_packs()?;
        }
        evicted
    }

    /// Writes the catalog, and removes every byte that it no longer speaks of.
    pub(crate) fn purge(mut self, overseer: &dyn Overseer) -> io::Result<()> {
        self.write_catalog()?;
        self.sweep(u64::MAX, overseer)
    }

    /// It leaves a margin, so that it is not needed again at once.
    fn evict(&mut self, spared: &[u64]) -> io::Result<u64> {
        let all = &self.catalog.checkpoints;
        let (kept, others): (Vec<_>, Vec<_>) =
            all.iter().partition(|it| it.name.is_some() || spared.contains(&it.id));
        let mut marks = Marks::default();
        for record in kept {
            self.mark(record.listing.into(), &mut marks)?;
        }
        if marks.bytes > self.budget {
            let why = format!(
                "this checkpoint and those with a name would take {}, and may take {} \
                 (max_checkpoint_bytes); delete some, or exclude what is large",
                size_in_words(marks.bytes),
                size_in_words(self.budget),
            );
            return Err(io::Error::new(ErrorKind::QuotaExceeded, why));
        }
        let mut fitting = 0;
        for record in others.iter().rev().take(MAX_UNNAMED / 10 * 9) {
            self.mark(record.listing.into(), &mut marks)?;
            if marks.bytes > self.budget / 5 * 4 {
                break;
            }
            fitting += 1;
        }
        let going: HashSet<_> = others.iter().rev().skip(fitting).map(|it| it.id).collect();
        self.catalog.checkpoints.retain(|it| !going.contains(&it.id));
        Ok(going.len() as u64)
    }

    fn mark(&self, root: Id, marks: &mut Marks) -> io::Result<()> {
        let fetch = |id| self.page(id);
        self.want(root, marks);
        for group in unless_damaged(pages::children(root, &fetch))? {
            if !marks.opened.insert(group) {
                continue;
            }
            self.want(group, marks);
            for page in unless_damaged(pages::children(group, &fetch))? {
                if marks.opened.insert(page) {
                    self.want(page, marks);
                    let entries: Vec<Entry> =
                        unless_damaged(fetch(page).and_then(|it| decode(&it)))?;
                    let files = entries.iter().filter_map(|entry| entry.content.object());
                    files.for_each(|(id, _)| self.want(id, marks));
                }
            }
        }
        Ok(())
    }

    fn want(&self, id: Id, marks: &mut Marks) {
        if marks.wanted.insert(id) {
            marks.bytes += self.objects.len_of(id).unwrap_or(0);
        }
    }

    /// Rewrites each pack that is slight, or of which more than one part in `parts` is unwanted.
    fn sweep(&mut self, parts: u64, overseer: &dyn Overseer) -> io::Result<()> {
        let (catalog, mut marks) = (&self.catalog, Marks::default());
        for record in &catalog.checkpoints {
            self.mark(record.listing.into(), &mut marks)?;
        }
        let partners = catalog.partners.iter().flat_map(|it| [it.seen, it.agreed]);
        for list in partners.chain(catalog.latest) {
            marks.wanted.extend(unless_damaged(pages::parts(list.into(), &|id| self.page(id)))?);
        }

        let mut packs = vec![(Vec::new(), 0); self.objects.packs.len()];
        for (id, &Span { pack, offset, len }) in &self.objects.spans {
            match marks.wanted.contains(id) {
                true => packs[pack].0.push((offset, *id)),
                false => packs[pack].1 += len,
            }
        }
        let mut doomed = Vec::new();
        for (pack, (mut wanted, waste)) in self.objects.packs.iter().zip(packs) {
            let Home::At(path) = &pack.home else { continue };
            if wanted.is_empty() {
                fs::remove_file(path)?;
            } else if pack.len < SLIGHT_BYTES || waste > pack.len / parts {
                wanted.sort_by_key(|&(offset, _)| offset);
                doomed.push((path.clone(), wanted, pack.len - waste));
            }
        }

        // A pack's worth at a time, so that little more disk is needed.
        let mut doomed = doomed.into_iter().peekable();
        while doomed.peek().is_some() {
            let (intake, mut moved, mut bytes) = (Intake::new(self, overseer), Vec::new(), 0);
            while let Some((path, wanted, len)) = doomed.next_if(|_| bytes < MAX_PACK_BYTES) {
                overseer.proceed()?;
                for (_, id) in wanted {
                    match self.objects.read(id, MAX_SMALL_BYTES) {
                        Err(cause) if is_damage(&cause) => {}
                        object => intake.append(id, &object?)?,
                    }
                }
                moved.push(path);
                bytes += len;
            }
            let drafts = intake.finish()?;
            self.take(drafts)?;
            moved.into_iter().try_for_each(fs::remove_file)?;
        }
        Ok(())
    }
}

/// A damaged page leads to nothing. Any other failure must not make objects seem unwanted.
fn unless_damaged<T>(read: io::Result<Vec<T>>) -> io::Result<Vec<T>> {
    read.or_else(|cause| if is_damage(&cause) { Ok(Vec::new()) } else { Err(cause) })
}
