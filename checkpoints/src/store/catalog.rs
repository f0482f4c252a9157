//! The one file of a store that is ever replaced. It says which checkpoints there are.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::SystemTime;

use eip_spec::types::{Checkpoint, Sieve};
use eip_spec::{Sha256Digest, Timestamp};
use serde::{Deserialize, Serialize};

use crate::listing::{Id, Listing};
use crate::{damaged, invalid};

const FILE: &str = "catalog.json";
const VERSION: u64 = 1;
const MAX_GLOBS: usize = 64;
const MAX_NAME_CHARS: usize = 100;
const MAX_NOTE_CHARS: usize = 200;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Catalog {
    checkpoints_version: u64,
    /// For a person who looks into the store.
    folder: String,
    /// What the other side of a sync knows this folder by.
    pub(crate) identity: String,
    next_id: u64,
    /// Oldest first.
    pub(crate) checkpoints: Vec<Record>,
    /// The last listing that was made. A file that still has its stamp from there is not read again.
    pub(crate) latest: Option<Sha256Digest>,
    /// The most recent is first.
    pub(crate) partners: Vec<Partner>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) id: u64,
    pub(crate) name: Option<String>,
    pub(crate) note: Option<String>,
    pub(crate) created_at: Timestamp,
    pub(crate) listing: Sha256Digest,
    pub(crate) sieve: Sieve,
    pub(crate) partial: bool,
    /// The permission bits of the folder itself.
    pub(crate) folder_mode: Option<u32>,
    entries: u64,
    pub(crate) bytes: u64,
    left_out: u64,
}

/// A folder that this one has been synced with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Partner {
    pub(crate) identity: String,
    /// Its listing, when it was last seen.
    pub(crate) seen: Sha256Digest,
    /// What each path held when the two last had the same.
    pub(crate) agreed: Sha256Digest,
}

impl Catalog {
    pub(super) fn new(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            checkpoints_version: VERSION,
            folder: folder.to_string_lossy().into(),
            identity: format!("{:016x}", getrandom::u64().map_err(io::Error::other)?),
            next_id: 1,
            checkpoints: Vec::new(),
            latest: None,
            partners: Vec::new(),
        })
    }

    pub(crate) fn read(store: &Path) -> io::Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            checkpoints_version: u64,
        }
        let path = store.join(FILE);
        let text = match fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            text => text?,
        };
        let catalog = serde_json::from_slice::<Self>(&text).ok();
        if let Some(catalog) = catalog.filter(|it| it.checkpoints_version == VERSION) {
            return Ok(Some(catalog));
        }
        Err(match serde_json::from_slice(&text) {
            Ok(Versioned { checkpoints_version: version }) if version > VERSION => {
                damaged(format_args!("{path:?} has format {version}, which needs a later eip"))
            }
            _ => damaged(format_args!("{path:?} is damaged; to start afresh, remove its folder")),
        })
    }

    pub(super) fn write(&self, store: &Path) -> io::Result<()> {
        let draft = store.join(FILE).with_extension(super::DRAFT);
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.sync_data()?;
        fs::rename(draft, store.join(FILE))?;
        super::sync_folder(store)
    }

    /// By its name or its id.
    pub(crate) fn find(&self, wanted: &str) -> io::Result<&Record> {
        let id = wanted.parse().ok();
        let is_it = |it: &&Record| Some(it.id) == id || it.name.as_deref() == Some(wanted);
        self.checkpoints.iter().find(is_it).ok_or_else(|| {
            let names = self.checkpoints.iter().rev().filter_map(|it| it.name.as_deref());
            let others = match Vec::from_iter(names.take(5)) {
                _ if id.is_some_and(|id| (1..self.next_id).contains(&id)) => {
                    "; it was deleted, or has made room for newer ones".into()
                }
                names if names.is_empty() => String::new(),
                names => format!("; the latest names are {}", names.join(", ")),
            };
            io::Error::new(
                ErrorKind::NotFound,
                format!("has no checkpoint `{wanted:.100}`{others}"),
            )
        })
    }

    pub(crate) fn check_free(&self, name: Option<&str>) -> io::Result<()> {
        match name.filter(|name| self.find(name).is_ok()) {
            None => Ok(()),
            Some(name) => Err(io::Error::new(
                ErrorKind::AlreadyExists,
                format!(
                    "has a checkpoint `{name}` already; choose another name, or delete that one"
                ),
            )),
        }
    }

    /// Gives it the next id. One that has its name goes.
    pub(crate) fn add(&mut self, record: Record) -> &Record {
        self.checkpoints.retain(|old| old.name.is_none() || old.name != record.name);
        self.checkpoints.push(Record { id: self.next_id, ..record });
        self.next_id += 1;
        &self.checkpoints[self.checkpoints.len() - 1]
    }
}

impl Record {
    pub(crate) fn new(listing: &Listing, root: Id, mut sieve: Sieve, note: Option<&str>) -> Self {
        // A sieve with more could not be read back. The listing names all that they left out.
        sieve.exclude.truncate(MAX_GLOBS);
        let left_out = listing.0.iter().filter_map(|entry| entry.content.reason()).count();
        Self {
            id: 0,
            name: None,
            note: note.map(|note| note.chars().take(MAX_NOTE_CHARS).collect()),
            created_at: SystemTime::now().into(),
            listing: root.into(),
            sieve,
            partial: false,
            folder_mode: None,
            entries: (listing.0.len() - left_out) as u64,
            bytes: listing.bytes(),
            left_out: left_out as u64,
        }
    }

    /// Its name, or else its id.
    pub(crate) fn title(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.id.to_string())
    }

    pub(crate) fn describe(&self) -> Checkpoint {
        let Self { id, name, note, created_at, entries, bytes, left_out, partial, .. } =
            self.clone();
        Checkpoint::new(id, name, note, created_at, entries, bytes, left_out, partial)
    }
}

pub(crate) fn check_name(name: Option<&str>) -> io::Result<()> {
    match name {
        Some(name) if name.parse::<u64>().is_ok() => {
            Err(invalid("a checkpoint's name cannot be a number, because its id is one"))
        }
        Some(name)
            if !(1..=MAX_NAME_CHARS).contains(&name.chars().count())
                || name.contains(char::is_control) =>
        {
            Err(invalid("a checkpoint's name is one line of 1 to 100 characters"))
        }
        _ => Ok(()),
    }
}
