//! Finds the files that match.
//!
//! Every core counts matches, file by file in the order of the walk, until the page is known to be
//! covered. Only the files that match are then read again for their lines. So memory follows the page,
//! and not the tree.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::num::NonZero;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use eip_spec::ErrorType;
use eip_spec::types::{FilePath, SkipReason};
use eip_walk::{Kind, Options, Walk};
use globset::GlobSet;
use parking_lot::Mutex;

use super::content::{Content, Measured, Reading, Stop};
use super::cursors::Position;
use super::query::Query;
use super::scanner::{Scanner, Style};
use crate::base::Outcome;
use crate::methods::Op;
use crate::methods::files::glob::Glob;
use crate::methods::files::{Operand, walk};
use crate::sys;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(8));

/// A batch ends after this many files that have something to tell, or this long.
const BATCH_FILES: usize = 4096;
const BATCH_TIME: Duration = Duration::from_millis(500);
/// The walk keeps about this many entries ahead, so that the other threads have work while one reads a folder.
const AHEAD: usize = 64;

/// Which files are searched.
pub(super) struct Choice {
    pub(super) options: Options,
    pub(super) pattern: Glob,
    pub(super) included: GlobSet,
    pub(super) excluded: GlobSet,
}

/// How far counting goes.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    /// Until so many lines match, with at most `per_file` from one file.
    Lines { wanted: u64, per_file: u64 },
    /// Until so many files match.
    Files { wanted: u64 },
    /// Likewise, and every match in them is counted.
    Counts { wanted: u64 },
}

/// What counting has shown of one entry. With no matches and no reason, it only marks progress.
pub(super) struct Counted {
    pub(super) position: Position,
    pub(super) matches: u64,
    pub(super) skipped: Option<SkipReason>,
}

pub(super) struct Candidates {
    pub(super) files: Files,
    remaining: Remaining,
    /// What the walk has given, and no thread has taken yet.
    ahead: VecDeque<(Position, Next)>,
    counted: VecDeque<Counted>,
}

/// Opens the files below a root.
pub(super) struct Files {
    pub(super) root: Operand,
    pub(super) query: Query,
    reading: Reading,
}

/// The entries that are yet to be counted.
struct Remaining {
    /// `None` if the root is a file.
    walk: Option<Walk>,
    is_root_next: bool,
    pattern: Glob,
    included: GlobSet,
    takes_links: bool,
    after: Option<Position>,
}

enum Next {
    Search(Kind),
    Skip(SkipReason),
    Pass,
}

impl Candidates {
    pub(super) fn open(
        op: &Op,
        root: FilePath,
        (query, reading): (Query, Reading),
        Choice { options, pattern, included, excluded }: Choice,
        after: Option<&Position>,
    ) -> Outcome<Self> {
        let root = Operand::target(op.fence(), "root", root)?;
        let metadata = root.metadata()?;
        let mut remaining = Remaining {
            walk: None,
            is_root_next: false,
            pattern,
            included,
            takes_links: reading == Reading::Lenient,
            after: after.cloned(),
        };
        if metadata.is_dir() {
            let walk = walk::open(op, &root, options)?
                .without(move |relative| excluded.is_match(relative))
                .starting_at(after.map_or("".as_ref(), Position::relative));
            remaining.walk = Some(walk);
        } else if !metadata.is_file() {
            let refusal =
                root.refuse(ErrorType::InvalidParams, "is neither a folder nor a regular file");
            return Err(refusal.with_detail("not_searchable"));
        } else if remaining.pattern.matches(root.spelled().path.file_name().unwrap_or_default()) {
            // Below a folder, a file that cannot be read is skipped. As the root, it is an error.
            root.open()?;
            remaining.is_root_next = true;
        }
        let files = Files { root, query, reading };
        Ok(Self { files, remaining, ahead: VecDeque::new(), counted: VecDeque::new() })
    }

    pub(super) fn names_not_utf8(&self) -> u64 {
        self.remaining.walk.as_ref().map_or(0, Walk::names_not_utf8)
    }

    /// Uses up the walk, and fails if more than `most` files are within `max_bytes`.
    pub(super) fn limit_files(mut self, op: &Op, most: u32, max_bytes: u64) -> Outcome<()> {
        let root = &self.files.root;
        let mut eligible = 0;
        while let Some((position, next)) = self.remaining.next(op, root)? {
            let metadata = || fs::metadata(root.path().join(position.relative()));
            if matches!(next, Next::Search(_)) && metadata().is_ok_and(|it| it.len() <= max_bytes) {
                if eligible == most {
                    let cause = format_args!("has more than {most} files to search (max_files)");
                    return Err(root.refuse(ErrorType::QuotaExceeded, cause));
                }
                eligible += 1;
            }
        }
        Ok(())
    }

    pub(super) fn next(&mut self, op: &Op, goal: Goal) -> Outcome<Option<Counted>> {
        if self.counted.is_empty() {
            self.count_batch(op, goal)?;
        }
        Ok(self.counted.pop_front())
    }

    fn count_batch(&mut self, op: &Op, goal: Goal) -> Outcome<()> {
        let (Goal::Lines { wanted, .. } | Goal::Files { wanted } | Goal::Counts { wanted }) = goal;
        let threads = if self.remaining.walk.is_some() { *THREADS } else { 1 };
        let remaining = Mutex::new(&mut self.remaining);
        let batch = Mutex::new(Batch {
            ahead: &mut self.ahead,
            counted: Vec::new(),
            wanted,
            last: None,
            started: Instant::now(),
        });
        let files = &self.files;
        let work = || {
            files.count_all(op, &remaining, &batch, goal).inspect_err(|_| batch.lock().wanted = 0)
        };
        std::thread::scope(|scope| {
            // Where no thread can be had, this one does all the work.
            let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
            let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
            let own = work();
            let joined = helpers.into_iter().map(|helper| {
                helper.join().unwrap_or_else(|_| Err(crate::base::answer::panicked()))
            });
            joined.fold(own, Result::and)
        })?;
        let Batch { mut counted, last, .. } = batch.into_inner();
        counted.sort_unstable_by(|one, other| one.position.cmp(&other.position));
        let last = last.filter(|last| counted.last().is_none_or(|told| told.position < *last));
        counted.extend(last.map(|position| Counted { position, matches: 0, skipped: None }));
        self.counted = counted.into();
        Ok(())
    }
}

/// What the threads share. Every file that is handed out is counted, so the results have no gap.
struct Batch<'a> {
    ahead: &'a mut VecDeque<(Position, Next)>,
    counted: Vec<Counted>,
    wanted: u64,
    last: Option<Position>,
    started: Instant,
}

impl Batch<'_> {
    fn is_over(&self) -> bool {
        self.wanted == 0
            || self.counted.len() >= BATCH_FILES
            || self.last.is_some() && self.started.elapsed() >= BATCH_TIME
    }

    /// The next file to search among the entries that are at hand.
    fn take_file(&mut self) -> Option<(Position, Kind)> {
        while let Some((position, next)) = self.ahead.pop_front() {
            self.last = Some(position.clone());
            match next {
                Next::Search(kind) => return Some((position, kind)),
                Next::Skip(reason) => {
                    self.counted.push(Counted { position, matches: 0, skipped: Some(reason) });
                }
                Next::Pass => {}
            }
        }
        None
    }
}

impl Remaining {
    /// Adds entries to those that are ahead. Tells whether there were any.
    fn walk_on(&mut self, op: &Op, root: &Operand, batch: &Mutex<Batch>) -> Outcome<bool> {
        let entries = std::iter::from_fn(|| self.next(op, root).transpose()).take(AHEAD);
        let entries = entries.collect::<Outcome<Vec<_>>>()?;
        let has_more = !entries.is_empty();
        batch.lock().ahead.extend(entries);
        Ok(has_more)
    }

    fn next(&mut self, op: &Op, root: &Operand) -> Outcome<Option<(Position, Next)>> {
        let Some(walk) = &mut self.walk else {
            let root = (Position::of("".as_ref()), Next::Search(Kind::File));
            return Ok(std::mem::take(&mut self.is_root_next).then_some(root));
        };
        let entry = match walk::step(op, root, walk)? {
            None => return Ok(None),
            Some(Ok(entry)) => entry,
            Some(Err(folder)) => {
                return Ok(Some((
                    Position::of(&folder.relative),
                    Next::Skip(SkipReason::Unreadable),
                )));
            }
        };
        let position = Position::of(&entry.relative);
        let is_wanted = (entry.kind == Kind::File || entry.kind == Kind::Link && self.takes_links)
            && self.after.as_ref() != Some(&position)
            && self.pattern.matches(&entry.relative.to_string_lossy())
            && (self.included.is_empty() || self.included.is_match(&entry.relative));
        let next = match entry.relative.to_str() {
            _ if !is_wanted => Next::Pass,
            None => Next::Skip(SkipReason::NameNotUtf8),
            Some(_) => Next::Search(entry.kind),
        };
        Ok(Some((position, next)))
    }
}

impl Files {
    /// `None` if no regular file is there any more.
    pub(super) fn scan(
        &self,
        op: &Op,
        at: &Position,
        style: Style,
    ) -> Result<Option<Scanner>, Stop> {
        let content = self.open(op, at.relative(), Kind::Link)?;
        Ok(content.map(|content| Scanner::new(content, style, Vec::new())))
    }

    fn open(&self, op: &Op, relative: &Path, kind: Kind) -> Result<Option<Content>, Stop> {
        let mut path = self.root.path().to_owned();
        path.extend(relative);
        let open = || -> io::Result<(Option<File>, fs::Metadata)> {
            let pinned = op.fence().target(&path)?;
            // A link may lead to a device, which must not be opened.
            if kind == Kind::Link
                && let metadata = fs::metadata(&*pinned)?
                && !metadata.is_file()
            {
                return Ok((None, metadata));
            }
            let file = sys::without_blocking().read(true).open(&*pinned)?;
            let metadata = file.metadata()?;
            Ok((metadata.is_file().then_some(file), metadata))
        };
        match (open(), self.reading) {
            (Ok((_, metadata)), _) if metadata.is_dir() => {
                Err(Stop::Skip(SkipReason::LinkToFolder))
            }
            (Ok((_, metadata)), Reading::Strict { max_file_bytes })
                if metadata.len() > max_file_bytes =>
            {
                Err(Stop::Skip(SkipReason::TooLarge))
            }
            (Ok((file, metadata)), reading) => {
                let file = file.map(|file| Measured::new(file, metadata.len()));
                Ok(file.map(|file| Content::new(file, reading, &self.query)))
            }
            (Err(cause), _) if cause.kind() == ErrorKind::NotFound => Ok(None),
            (Err(cause), _) if sys::is_out_of_descriptors(&cause) => {
                Err(Stop::Fail(self.root.failed(cause)))
            }
            (Err(_), _) => Err(Stop::Skip(SkipReason::Unreadable)),
        }
    }

    /// `None` at the end of the batch. A thread waits for the walk only if it has nothing else to do.
    fn next_file(
        &self,
        op: &Op,
        remaining: &Mutex<&mut Remaining>,
        batch: &Mutex<Batch>,
    ) -> Outcome<Option<(Position, Kind)>> {
        loop {
            let (file, is_low) = match &mut *batch.lock() {
                batch if batch.is_over() => return Ok(None),
                batch => (batch.take_file(), batch.ahead.len() < AHEAD),
            };
            if file.is_some() {
                if is_low && let Some(mut remaining) = remaining.try_lock() {
                    remaining.walk_on(op, &self.root, batch)?;
                }
                return Ok(file);
            }
            // Another thread may have walked on while this one waited.
            let mut remaining = remaining.lock();
            let is_dry = batch.lock().ahead.is_empty();
            if is_dry && !remaining.walk_on(op, &self.root, batch)? {
                return Ok(None);
            }
        }
    }

    /// One thread's share of a batch.
    fn count_all(
        &self,
        op: &Op,
        remaining: &Mutex<&mut Remaining>,
        batch: &Mutex<Batch>,
        goal: Goal,
    ) -> Outcome<()> {
        // A query of its own spares each search a lock.
        let query = self.query.clone();
        let style = Style { counts_all: matches!(goal, Goal::Counts { .. }), ..Style::default() };
        let mut buffer = Vec::new();
        loop {
            let Some((position, kind)) = self.next_file(op, remaining, batch)? else {
                return Ok(());
            };
            let counted = self.open(op, position.relative(), kind).and_then(|content| {
                let Some(content) = content else { return Ok((0, None)) };
                let mut scanner = Scanner::new(content, style, std::mem::take(&mut buffer));
                let counted = self.count(op, &mut scanner, &query, goal);
                buffer = scanner.into_buffer();
                counted
            });
            let (matches, skipped) = match counted {
                Ok((0, None)) => continue,
                Ok(counted) => counted,
                Err(Stop::Skip(reason)) => (0, Some(reason)),
                Err(Stop::Fail(error)) => return Err(error),
            };
            let results = if let Goal::Lines { .. } = goal { matches } else { matches.min(1) };
            let mut batch = batch.lock();
            batch.wanted = batch.wanted.saturating_sub(results);
            batch.counted.push(Counted { position, matches, skipped });
        }
    }

    /// The matches of one file, and why there may be more.
    fn count(
        &self,
        op: &Op,
        scanner: &mut Scanner,
        query: &Query,
        goal: Goal,
    ) -> Result<(u64, Option<SkipReason>), Stop> {
        let most = match goal {
            Goal::Lines { wanted, per_file } => wanted.min(per_file),
            Goal::Files { .. } => 1,
            Goal::Counts { .. } => u64::MAX,
        };
        let check = || op.check();
        let mut matches = 0;
        while matches < most {
            match scanner.next(query, &check)? {
                Some(row) => matches += row.matches,
                None => return Ok((matches, scanner.doubt(query))),
            }
        }
        // Bad bytes after the last match that is needed still disqualify the file.
        if self.reading != Reading::Lenient {
            scanner.drain(&check)?;
        }
        Ok((matches, None))
    }
}
