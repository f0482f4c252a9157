//! Deciding what a sync does with each path, from three lists: the source, the destination, and what the
//! two last agreed on.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;

use eip_spec::types::ChangeReport;
use serde::{Deserialize, Serialize};

use super::{Direction, SyncRules};
use crate::compare::{Change, Excluded, with_parents};
use crate::listing::{
    Content, Listing, Reason, ancestors, remark, repository_of, side_by_side, way_to,
};
use crate::store::pages::Row;

const CONFLICT: &str = "it has changed on both sides";
const UNRELATED: &str = "it differs, and no earlier sync tells which side has changed";
const KEPT: &str = "only the destination has changed it";
const UNDELETED: &str = "the source has deleted it, but no sync put it in the destination";
const UNPULLED: &str = "it differs, but a pull leaves .git out";

/// What a path held when both sides last had the same. It is stored as it is declared.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Agreement {
    #[serde(with = "serde_bytes")]
    path: Vec<u8>,
    content: Content,
    was_pushed: bool,
    was_pulled: bool,
}

impl Row for Agreement {
    fn path(&self) -> &[u8] {
        &self.path
    }
}

#[derive(Debug)]
pub(super) struct Proposal {
    direction: Direction,
    /// As they are if no change is made.
    agreements: Vec<Agreement>,
    left_alone: ChangeReport,
    pub(super) overlooked: Vec<String>,
}

/// A path at which the two sides differ.
struct Difference<'a> {
    change: Change,
    agreed: Option<&'a Agreement>,
}

enum Verdict {
    Copy,
    /// It is the destination's own.
    Ignore,
    Keep(&'static str),
    Refuse(&'static str),
}

impl Proposal {
    /// Also gives the changes to make.
    pub(super) fn new(
        source: &Listing,
        destination: &Listing,
        agreed: Vec<Agreement>,
        direction: Direction,
        rules: &SyncRules,
    ) -> io::Result<(Self, Vec<Change>)> {
        let excluded = Excluded::new(&rules.sieve.exclude)?;
        let mut this = Self {
            direction,
            agreements: Vec::new(),
            left_alone: ChangeReport::default(),
            overlooked: Vec::new(),
        };
        let (mut differences, mut closed) = (Vec::new(), HashSet::new());
        let is_closed =
            |closed: &HashSet<&[u8]>, path: &[u8]| way_to(path).any(|it| closed.contains(it));
        let mut earlier = agreed.iter().peekable();
        for (path, old, new) in side_by_side(destination, source) {
            // What neither side lists has gone from both, unless they leave it out.
            let unlisted = std::iter::from_fn(|| earlier.next_if(|it| it.path[..] < *path));
            this.agreements.extend(unlisted.filter(|it| is_closed(&closed, &it.path)).cloned());
            let agreed = earlier.next_if(|it| it.path == path);
            let [from, to] = [old, new].map(|entry| entry.map(|it| &it.content));
            if let Some(same) = to.filter(|it| from == to && it.reason().is_none()) {
                this.agreements.push(Agreement::after(agreed, path, same));
                continue;
            }
            this.agreements.extend(agreed.cloned());
            let is_listed = |side: Option<&Content>| side.is_some_and(|it| it.reason().is_none());
            if rules.sieve.respect_git_ignore
                && (is_listed(to) && is_ignored(destination, path)
                    || is_listed(from) && agreed.is_some() && is_ignored(source, path))
            {
                this.overlooked.push(String::from_utf8_lossy(path).into());
            }
            if is_closed(&closed, path) {
                continue;
            }
            let change = Change::new(path, old, new);
            // The other side may not have obeyed the sieve.
            if change.reason().is_some() || excluded.has(path) {
                closed.insert(path);
                this.explain(&change);
            } else {
                differences.push(Difference { change, agreed });
            }
        }
        this.agreements.extend(earlier.filter(|it| is_closed(&closed, &it.path)).cloned());
        let changes = this.decide(differences, rules);
        Ok((this, with_parents(changes, destination, source)))
    }

    /// For a path that either side leaves out.
    fn explain(&mut self, change: &Change) {
        let Some(reason) = change.reason().filter(|_| change.after.is_some()) else { return };
        let is_source = change.to().is_some_and(|it| it.reason().is_some());
        let side = if is_source { "source" } else { "destination" };
        let remark = remark(&change.path, format!("in the {side}, {}", reason.in_words()));
        match reason {
            Reason::Excluded | Reason::Ignored if is_source => {}
            Reason::Unreadable | Reason::Restless => self.left_alone.failed.push(remark),
            _ => self.left_alone.passed_over.push(remark),
        }
    }

    fn decide(&mut self, differences: Vec<Difference>, rules: &SyncRules) -> Vec<Change> {
        // A mix of two repositories is no repository, so each `.git` goes whole or not at all.
        let mut repositories = BTreeMap::<Vec<u8>, Vec<Difference>>::new();
        let (mut changes, mut named) = (Vec::new(), HashMap::new());
        for difference in differences {
            if let Some(repository) = repository_of(&difference.change.path) {
                repositories.entry(repository.into()).or_default().push(difference);
                continue;
            }
            let verdict = self.judge(&difference, rules);
            if let Verdict::Copy = verdict {
                changes.push(difference.change);
            } else if let Verdict::Keep(why) | Verdict::Refuse(why) = verdict {
                // What holds for a folder is not said again of all that is in it.
                let Change { path, before, after } = difference.change;
                if !ancestors(&path).any(|folder| named.get(folder) == Some(&why)) {
                    self.record(&path, &verdict);
                    named.extend((before.is_none() || after.is_none()).then_some((path, why)));
                }
            }
        }
        for (path, differences) in repositories {
            match self.judge_repository(&path, &differences, rules) {
                Verdict::Copy => changes.extend(differences.into_iter().map(|it| it.change)),
                verdict => self.record(&path, &verdict),
            }
        }
        changes
    }

    fn record(&mut self, path: &[u8], verdict: &Verdict) {
        match *verdict {
            Verdict::Keep(why) => self.left_alone.passed_over.push(remark(path, why)),
            Verdict::Refuse(why) => self.left_alone.failed.push(remark(path, why)),
            Verdict::Copy | Verdict::Ignore => {}
        }
    }

    fn judge(&self, difference: &Difference, rules: &SyncRules) -> Verdict {
        let Difference { change, agreed } = difference;
        let was_put_there = agreed.is_some_and(|it| it.was_put(self.direction));
        let differs_in_mode_only = match change.from().zip(change.to()) {
            Some((Content::Folder { .. }, Content::Folder { .. })) => true,
            Some((from, to)) => from.object().is_some() && from.object() == to.object(),
            None => false,
        };
        match difference.sides() {
            _ if change.after.is_none() && agreed.is_none() => Verdict::Ignore,
            (false, _) if !rules.forces => Verdict::Keep(KEPT),
            (_, true) if !rules.forces && !differs_in_mode_only => {
                Verdict::Refuse(if agreed.is_some() { CONFLICT } else { UNRELATED })
            }
            _ if change.after.is_none() && !was_put_there && !rules.deletes => {
                Verdict::Keep(UNDELETED)
            }
            _ => Verdict::Copy,
        }
    }

    fn judge_repository(
        &self,
        path: &[u8],
        differences: &[Difference],
        rules: &SyncRules,
    ) -> Verdict {
        let whole = differences.first().filter(|it| it.change.path == path);
        // Even `git status` rewrites the index.
        let telling = differences.iter().filter(|it| it.change.path[path.len()..] != *b"/index");
        let sides = telling.map(Difference::sides).reduce(|a, b| (a.0 || b.0, a.1 || b.1));
        let is_deletion = whole.is_some_and(|it| it.change.after.is_none());
        match sides {
            None => Verdict::Ignore,
            _ if let Some(whole) = whole.filter(|_| is_deletion)
                && let verdict @ (Verdict::Ignore | Verdict::Keep(_)) =
                    self.judge(whole, rules) =>
            {
                verdict
            }
            Some((true, _)) if self.direction == Direction::Pull && !rules.pulls_git => {
                Verdict::Keep(UNPULLED)
            }
            Some((false, _)) if self.direction == Direction::Pull && !rules.pulls_git => {
                Verdict::Ignore
            }
            _ if rules.forces => Verdict::Copy,
            Some((false, _)) => Verdict::Keep(KEPT),
            Some((true, true)) => Verdict::Refuse(CONFLICT),
            Some((true, false)) => Verdict::Copy,
        }
    }

    /// Gives what the two now agree on, and the whole report.
    pub(super) fn settle(
        self,
        changes: &[Change],
        mut done: ChangeReport,
    ) -> (Vec<Agreement>, ChangeReport) {
        let Self { direction, agreements, left_alone, .. } = self;
        let missed: HashSet<_> =
            done.failed.iter().chain(&done.passed_over).map(|it| &*it.relative_path).collect();
        let made =
            changes.iter().filter(|it| !missed.contains(&*String::from_utf8_lossy(&it.path)));
        let mut settled = Vec::with_capacity(agreements.len());
        let mut earlier = agreements.into_iter().peekable();
        for change in made {
            settled.extend(std::iter::from_fn(|| earlier.next_if(|it| it.path < change.path)));
            let old = earlier.next_if(|it| it.path == change.path);
            let Some(content) = change.to() else { continue };
            let mut new = Agreement::after(old.as_ref(), &change.path, content);
            // A file that the destination had before any sync stays its own, whatever is written to it.
            if change.before.is_none() {
                new.was_pushed |= direction == Direction::Push;
                new.was_pulled |= direction == Direction::Pull;
            }
            settled.push(new);
        }
        settled.extend(earlier);
        done.passed_over.splice(..0, left_alone.passed_over);
        done.failed.splice(..0, left_alone.failed);
        (settled, done)
    }
}

fn is_ignored(listing: &Listing, path: &[u8]) -> bool {
    let is_it = |step| listing.content(step) == Some(&Content::LeftOut(Reason::Ignored));
    way_to(path).any(is_it)
}

impl Agreement {
    fn after(earlier: Option<&Self>, path: &[u8], content: &Content) -> Self {
        let (was_pushed, was_pulled) =
            earlier.map_or((false, false), |it| (it.was_pushed, it.was_pulled));
        Self { path: path.into(), content: content.clone(), was_pushed, was_pulled }
    }

    fn was_put(&self, direction: Direction) -> bool {
        if direction == Direction::Push { self.was_pushed } else { self.was_pulled }
    }
}

impl Difference<'_> {
    /// Whether the source has changed since they agreed, and whether the destination has.
    fn sides(&self) -> (bool, bool) {
        let agreed = self.agreed.map(|it| &it.content);
        (self.change.to() != agreed, self.change.from() != agreed)
    }
}
