//! Making one folder like another, without losing what changed there.
//!
//! The host plans, and remembers what the two last agreed on. The other side only answers:
//!
//! ```text
//! host                              other side
//! survey                       ←    describe
//! plan
//! a push:  pack_order          →    obey
//! a pull:  wanted              →    gather
//!          carry_out           ←
//! settle
//! ```

mod plan;
mod receive;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use eip_spec::Sha256Digest;
use eip_spec::types::{ChangeReport, Sieve, Stage};
use serde::{Deserialize, Serialize};

use self::plan::{Agreement, Proposal};
use self::receive::Order;
use crate::cursor::Cursor;
use crate::listing::{Id, Listing, as_path, check_path, total};
use crate::scan::{Purpose, Scan, Scanned};
use crate::store::catalog::Partner;
use crate::store::pack::{Objects, Writer, decode, encode};
use crate::store::pages::{self, MAX_PAGE_BYTES};
use crate::store::{Care, Intake, Store};
use crate::{Workspace, invalid};

const MAX_PARTNERS: usize = 32;

/// Which way a sync goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    /// From the host.
    Push,
    /// To the host.
    Pull,
}

/// What a sync may do beyond the safe default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SyncRules {
    /// What both sides leave out.
    pub sieve: Sieve,
    /// Whether what the source has deleted goes, even if no sync put it in the destination.
    pub deletes: bool,
    /// Whether the source wins where the destination has changed.
    pub forces: bool,
    /// Whether a pull takes `.git`, whose hooks and settings the host would run.
    pub pulls_git: bool,
}

impl Default for SyncRules {
    fn default() -> Self {
        Self { sieve: Sieve::new(), deletes: false, forces: false, pulls_git: false }
    }
}

/// The host's folder, as it is now.
#[derive(Debug)]
pub struct Survey(Listing);

/// What a sync is about to do.
#[derive(Debug)]
pub struct Plan {
    partner: String,
    theirs: Listing,
    proposal: Proposal,
    order: Order,
}

/// The label of the pack in which the other side describes itself.
#[derive(Serialize, Deserialize)]
struct Description {
    listing: Id,
    identity: String,
    #[serde(with = "serde_bytes")]
    real: Vec<u8>,
    /// Absent if there is no such folder.
    inode: Option<u64>,
}

/// A file's path, and its length.
type Wanted = (serde_bytes::ByteBuf, u64);

impl Workspace<'_> {
    /// The listings of other folders that the host has, most recent first.
    pub fn known(&self) -> io::Result<Vec<Sha256Digest>> {
        Ok(self.catalog()?.iter().flat_map(|it| &it.partners).map(|it| it.seen).collect())
    }

    /// Lists and hashes the host's folder.
    pub fn survey(&self, sieve: &Sieve) -> io::Result<Survey> {
        self.hash(sieve).map(|(_, scanned)| Survey(scanned.listing))
    }

    fn hash(&self, sieve: &Sieve) -> io::Result<(Store, Scanned)> {
        let mut store = self.store()?;
        let scanned = Scan { sieve, against: None, purpose: Purpose::Compare, verifies: false }
            .run(self, &mut store)?;
        store.commit(&[], self.overseer).map(|_| (store, scanned))
    }

    /// Writes the folder's listing, less the pages of the first `known` one that the store still has.
    pub fn describe(
        &self,
        sieve: &Sieve,
        known: &[Sha256Digest],
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (store, Scanned { root, .. }) = self.hash(sieve)?;
        let parts = |root| pages::parts(root, &|id| store.page(id));
        let theirs = known.iter().find_map(|&known| parts(known.into()).ok());
        let theirs: HashSet<_> = theirs.into_iter().flatten().collect();
        let mut pack = Writer::new(out);
        for id in parts(root)?.into_iter().filter(|id| !theirs.contains(id)) {
            pack.add(id, &store.page(id)?)?;
        }
        let description = Description {
            listing: root,
            identity: store.catalog.identity.clone(),
            real: self.real.as_os_str().as_bytes().into(),
            inode: self.root()?.map(|root| root.metadata()).transpose()?.map(|it| it.ino()),
        };
        pack.finish(encode(&description)).map(drop)
    }

    /// Compares the two folders with what they last agreed on. The other side is not trusted.
    pub fn plan(
        &self,
        Survey(mine): &Survey,
        described: File,
        direction: Direction,
        rules: &SyncRules,
    ) -> io::Result<Plan> {
        let (sent, label) = Objects::received(described)?;
        let description: Description = decode(&label)?;
        self.check_apart(&description, direction)?;
        let store = self.store()?;
        let fetch =
            |id| if sent.contains(id) { sent.read(id, MAX_PAGE_BYTES) } else { store.page(id) };
        let theirs = Listing(pages::read(description.listing, &fetch)?);
        theirs.check()?;
        let (source, destination) = match direction {
            Direction::Push => (mine, &theirs),
            Direction::Pull => (&theirs, mine),
        };
        // An empty destination has been made anew, and has not deleted each file.
        let is_fresh = destination.0.is_empty();
        let partner = store.catalog.partners.iter().find(|it| it.identity == description.identity);
        let agreed = partner.filter(|_| !is_fresh).map(|it| store.list::<Agreement>(it.agreed));
        let agreed = agreed.transpose()?.unwrap_or_default();
        let (proposal, changes) = Proposal::new(source, destination, agreed, direction, rules)?;
        let makes_root = match direction {
            Direction::Push => description.inode.is_none(),
            Direction::Pull => self.root()?.is_none(),
        };
        let order = Order::new(changes, &rules.sieve, is_fresh, makes_root);
        Ok(Plan { partner: description.identity, theirs, proposal, order })
    }

    fn check_apart(&self, other: &Description, direction: Direction) -> io::Result<()> {
        let theirs = as_path(&other.real);
        match direction {
            Direction::Push => drop(self.existing_root()?),
            Direction::Pull if other.inode.is_none() => {
                let why = format!("the environment has no folder {theirs:?}");
                return Err(io::Error::new(io::ErrorKind::NotFound, why));
            }
            Direction::Pull => {}
        }
        let is_here = || Path::new(theirs).metadata().ok().map(|it| it.ino()) == other.inode;
        let is_nested = theirs != self.real
            && (theirs.starts_with(&self.real) || self.real.starts_with(theirs));
        match is_nested && other.inode.is_some() && is_here() {
            true => Err(invalid(format_args!("it and {theirs:?} lie one inside the other"))),
            false => Ok(()),
        }
    }

    /// Writes a push: the changes, and the content that they need.
    pub fn pack_order(&self, plan: &Plan, out: &mut dyn Write) -> io::Result<()> {
        self.pack(&plan.order.wanted(), encode(&plan.order), out)
    }

    /// Writes the files that a pull has asked for.
    pub fn gather(&self, wanted: &[u8], out: &mut dyn Write) -> io::Result<()> {
        self.pack(&decode::<Vec<Wanted>>(wanted)?, Vec::new(), out)
    }

    fn pack(&self, wanted: &[Wanted], label: Vec<u8>, out: &mut dyn Write) -> io::Result<()> {
        self.overseer.begin(Stage::Sending, total(wanted.iter().map(|(_, len)| *len)));
        let (root, mut pack) = (self.existing_root()?, Writer::new(out));
        let mut cursor = Cursor::new(&root);
        for (path, len) in wanted {
            check_path(path)?;
            let file = cursor.open_file(path).ok().filter(|_| !self.is_hidden(path));
            // The other side names a file that does not come, or comes with another hash.
            if let Some(file) = file.filter(|it| it.metadata().is_ok_and(|it| it.is_file())) {
                pack.add_from(file, *len, self.overseer)?;
            }
        }
        pack.finish(label).map(drop)
    }

    /// Makes the changes of a push.
    pub fn obey(&self, order: File) -> io::Result<ChangeReport> {
        let (sent, label) = Objects::received(order)?;
        self.receive(&decode(&label)?, &sent)
    }

    /// Makes the changes of a pull, with the files that were gathered for it, if it needs any.
    pub fn carry_out(&self, plan: &Plan, gathered: Option<File>) -> io::Result<ChangeReport> {
        let sent = gathered.map(Objects::received).transpose()?.unwrap_or_default().0;
        self.receive(&plan.order, &sent)
    }

    /// Remembers what the two now agree on. `done` is what the destination has reported.
    pub fn settle(&self, plan: Plan, done: ChangeReport) -> io::Result<ChangeReport> {
        let (agreed, report) = plan.proposal.settle(&plan.order.changes, done);
        let mut store = self.store()?;
        let intake = Intake::new(&store, self.overseer);
        let seen = intake.put_list(&plan.theirs.0, Care::Trust)?.into();
        let agreed = intake.put_list(&agreed, Care::Trust)?.into();
        let drafts = intake.finish()?;
        store.take(drafts)?;
        let partners = &mut store.catalog.partners;
        partners.retain(|other| other.identity != plan.partner);
        partners.insert(0, Partner { identity: plan.partner, seen, agreed });
        partners.truncate(MAX_PARTNERS);
        store.commit(&[], self.overseer).map(|_| report)
    }
}

impl Plan {
    /// Whether the destination has nothing to do.
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    /// The paths that Git ignores on one side only, because only the other knows that they are tracked.
    /// If there are any, plan again with these in the sieve's `include`.
    pub fn overlooked(&self) -> &[String] {
        &self.proposal.overlooked
    }

    /// What a pull must ask the other side to gather, if anything.
    pub fn wanted(&self) -> Option<Vec<u8>> {
        Some(self.order.wanted()).filter(|it| !it.is_empty()).map(|it| encode(&it))
    }

    /// What it would report, if each change succeeded.
    pub fn forecast(self) -> ChangeReport {
        let mut done = ChangeReport::default();
        done.changes = self.order.changes.iter().map(|change| change.describe()).collect();
        self.proposal.settle(&self.order.changes, done).1
    }
}
