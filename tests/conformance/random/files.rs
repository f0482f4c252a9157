//! A model of one folder, and the calls that look at it or change it.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::host::{Host, error_type, named};
use crate::verdict::Check;

const MISSING: &str = "not_found_or_denied";
const DENIED: &str = "denied";
const CONFLICT: &str = "conflict";
/// For a refusal whose type the specification leaves open.
const ANY: [&str; 6] =
    [MISSING, DENIED, CONFLICT, "invalid_params", "unsupported", "provider_unavailable"];

#[derive(Clone, Debug)]
pub(super) enum Action {
    Write {
        path: String,
        mode: &'static str,
        text: &'static str,
    },
    Mkdir {
        path: String,
        parents: bool,
        exist_ok: bool,
    },
    Copy {
        from: String,
        to: String,
        replace: bool,
    },
    Move {
        from: String,
        to: String,
        replace: bool,
    },
    Remove {
        path: String,
        kind: &'static str,
        recursive: bool,
    },
    Read {
        path: String,
        offset: usize,
        limit: usize,
    },
    Stat {
        path: String,
    },
    List {
        path: String,
    },
    /// The last change once more, under its id.
    Repeat,
}

/// By path. A folder has no text.
type Entries = BTreeMap<String, Option<String>>;
/// A pattern for the result, or the types of error that would be right.
type Expected = Result<Value, Vec<&'static str>>;

#[derive(Default)]
pub(super) struct Tree {
    entries: Entries,
    /// Its method, its params and its reply.
    last_change: Option<(&'static str, Value, Value)>,
    count: u32,
}

impl Action {
    pub(super) fn random(rng: &mut Rng) -> Self {
        // Few names, so that calls meet. Two of them sort on either side of `a/`.
        let path = |rng: &mut Rng| {
            let depth = [1, 1, 1, 2, 2, 3][rng.usize(..6)];
            (0..depth).map(|_| ["a", "a", "a-", "é"][rng.usize(..4)]).collect::<Vec<_>>().join("/")
        };
        let (path, to, one, other) = (path(rng), path(rng), rng.bool(), rng.bool());
        match rng.u8(..14) {
            0..3 => Self::Write {
                path,
                mode: ["create", "upsert", "replace", "append"][rng.usize(..4)],
                text: ["", "one\n", "no end", "\n\nü\r\n"][rng.usize(..4)],
            },
            3..6 => Self::Mkdir { path, parents: one, exist_ok: other },
            6 => Self::Copy { from: path, to, replace: one },
            7 | 8 => Self::Move { from: path, to, replace: one },
            9 => Self::Remove {
                path,
                kind: if one { "file" } else { "directory" },
                recursive: other,
            },
            10 => Self::Read { path, offset: rng.usize(..3), limit: rng.usize(1..4) },
            11 => Self::Stat { path },
            12 => Self::List { path },
            _ => Self::Repeat,
        }
    }

    pub(super) fn method(&self) -> &'static str {
        match self {
            Self::Write { .. } | Self::Repeat => "file.write_text",
            Self::Mkdir { .. } => "file.mkdir",
            Self::Copy { .. } => "file.copy",
            Self::Move { .. } => "file.move",
            Self::Remove { .. } => "file.remove",
            Self::Read { .. } => "file.read_text",
            Self::Stat { .. } => "file.stat",
            Self::List { .. } => "file.list",
        }
    }

    fn params(&self, host: &Host) -> Value {
        match self {
            Self::Write { path, mode, text } => host.write(path, mode, text),
            Self::Mkdir { path, parents, exist_ok } => {
                host.at(path, json!({ "parents": parents, "exist_ok": exist_ok }))
            }
            Self::Copy { from, to, replace } | Self::Move { from, to, replace } => {
                host.pair(from, to, *replace)
            }
            Self::Remove { path, kind, recursive } => host.at(
                path,
                json!({ "expected_kind": kind, "recursive": recursive, "max_entries": 1000 }),
            ),
            Self::Read { path, offset, limit } => {
                host.page(path, json!({ "line_offset": offset, "line_limit": limit }))
            }
            Self::Stat { path } | Self::List { path } => host.at(path, json!({})),
            Self::Repeat => Value::Null,
        }
    }
}

impl Tree {
    pub(super) fn apply(&mut self, host: &mut Host, action: &Action) -> Check {
        if let Action::Repeat = action {
            let Some((method, params, first)) = self.last_change.clone() else { return Ok(()) };
            let again = host.call(method, params)?;
            host.same([&again["result"], &again["error"]], [&first["result"], &first["error"]])?;
            return self.compare(host);
        }
        self.count += 1;
        let params = named(&format!("step-{}", self.count), action.params(host));
        let reply = host.call(action.method(), params.clone())?;
        // A copy or a move onto itself may be refused or not. It must change nothing.
        let is_to_itself = matches!(action, Action::Copy { from, to, .. } | Action::Move { from, to, .. } if from == to);
        match self.expect(action) {
            Ok(pattern) => host.fit(&reply, json!({ "result": pattern }))?,
            Err(_) if is_to_itself && reply["result"].is_object() => {}
            Err(kinds) => {
                host.that(kinds.contains(&error_type(&reply)), kinds.join(" or "), &reply)?
            }
        }
        if matches!(action, Action::Read { .. } | Action::Stat { .. } | Action::List { .. }) {
            return Ok(());
        }
        self.last_change = Some((action.method(), params, reply));
        self.compare(host)
    }

    fn compare(&self, host: &mut Host) -> Check {
        host.has_entries(&self.entries.keys().cloned().collect::<Vec<_>>().join(" "))?;
        let mut files = self.entries.iter().filter_map(|(path, text)| Some((path, text.as_ref()?)));
        files.try_for_each(|(path, text)| host.holds(path, text))
    }

    /// Changes the model only if the call is to succeed.
    fn expect(&mut self, action: &Action) -> Expected {
        match action {
            Action::Write { path, mode, text } => {
                let before = self.writable(path, mode)?;
                let kept = before.filter(|_| *mode == "append").unwrap_or_default();
                self.entries.insert(path.clone(), Some(kept + text));
                Ok(json!({ "bytes_written": text.len() }))
            }
            Action::Mkdir { path, parents, exist_ok } => self.mkdir(path, *parents, *exist_ok),
            Action::Copy { from, to, replace } => {
                let (text, _) = both(
                    self.text(from),
                    self.writable(to, if *replace { "upsert" } else { "create" }),
                )?;
                (from != to).then_some(()).ok_or(ANY)?;
                self.entries.insert(to.clone(), Some(text.clone()));
                Ok(json!({ "bytes_copied": text.len() }))
            }
            Action::Move { from, to, replace } => self.rename(from, to, *replace),
            Action::Remove { path, kind, recursive } => {
                let is_folder = self.existing(path)?.is_none();
                let count = self.tree_at(path).len();
                if is_folder != (*kind == "directory") {
                    return Err(vec![CONFLICT]);
                }
                (count == 1 || *recursive).then_some(()).ok_or(ANY)?;
                self.take(path);
                Ok(json!({ "removed_entries": count }))
            }
            Action::Read { path, offset, limit } => {
                let text = self.text(path)?;
                let mut lines = text.split_inclusive('\n').skip(*offset);
                let page: Vec<_> = lines.by_ref().take(*limit).collect();
                Ok(
                    json!({ "text": page.concat(), "lines_read": page.len(), "has_more": lines.next().is_some() }),
                )
            }
            Action::Stat { path } => Ok(json!({ "info": match self.existing(path)? {
                Some(text) => json!({ "kind": "file", "size_bytes": text.len() }),
                None => json!({ "kind": "directory" }),
            } })),
            Action::List { path } => {
                self.existing(path)?.is_none().then_some(()).ok_or([DENIED])?;
                let names =
                    self.tree_at(path).into_keys().filter(|rest| rest.matches('/').count() == 1);
                Ok(
                    json!({ "entries": names.map(|rest| json!({ "relative_path": rest[1..] })).collect::<Value>() }),
                )
            }
            Action::Repeat => Ok(Value::Null),
        }
    }

    fn mkdir(&mut self, path: &str, parents: bool, exist_ok: bool) -> Expected {
        match self.look(path) {
            Ok(Some(None)) if exist_ok => return Ok(json!({ "created_directories": 0 })),
            Ok(Some(_)) => return Err(vec![CONFLICT]),
            Err(kinds) if !parents || kinds != [MISSING] => return Err(kinds),
            _ => {}
        }
        let before = self.entries.len();
        self.entries.extend(ancestors(path).chain([path]).map(|folder| (folder.into(), None)));
        Ok(json!({ "created_directories": self.entries.len() - before }))
    }

    fn rename(&mut self, from: &str, to: &str, replace: bool) -> Expected {
        let is_within =
            |inner: &str, outer| inner == outer || ancestors(inner).any(|it| it == outer);
        if is_within(from, to) || is_within(to, from) {
            return Err(ANY.into());
        }
        let is_in_the_way = self
            .look(to)
            .and_then(|it| if it.is_some() && !replace { Err(vec![CONFLICT]) } else { Ok(it) });
        let (source, destination) = both(self.existing(from), is_in_the_way)?;
        if destination.is_some_and(|it| it.is_some() != source.is_some()) {
            return Err(vec![DENIED]);
        }
        self.take(to);
        let moved = self.take(from);
        self.entries.extend(moved.into_iter().map(|(rest, text)| (format!("{to}{rest}"), text)));
        Ok(json!({}))
    }

    /// What is at `path`, if its folder exists.
    fn look(&self, path: &str) -> Result<Option<Option<String>>, Vec<&'static str>> {
        for folder in ancestors(path) {
            match self.entries.get(folder) {
                Some(None) => {}
                // It is as much missing as it is of the wrong kind, or in the way.
                Some(Some(_)) => return Err(vec![MISSING, DENIED, CONFLICT]),
                None => return Err(vec![MISSING]),
            }
        }
        Ok(self.entries.get(path).cloned())
    }

    fn existing(&self, path: &str) -> Result<Option<String>, Vec<&'static str>> {
        self.look(path)?.ok_or(vec![MISSING])
    }

    fn text(&self, path: &str) -> Result<String, Vec<&'static str>> {
        self.existing(path)?.ok_or(vec![DENIED])
    }

    /// Gives the text that is there.
    fn writable(&self, path: &str, mode: &str) -> Result<Option<String>, Vec<&'static str>> {
        match (self.look(path)?, mode) {
            (Some(None), "create") => Err(vec![CONFLICT, DENIED]),
            (Some(None), _) => Err(vec![DENIED]),
            (Some(_), "create") => Err(vec![CONFLICT]),
            (None, "replace" | "append") => Err(vec![MISSING]),
            (found, _) => Ok(found.flatten()),
        }
    }

    /// The entry and all below it, each by the rest of its path.
    fn tree_at(&self, path: &str) -> Entries {
        let below = |(whole, text): (&String, &Option<String>)| {
            let rest =
                whole.strip_prefix(path).filter(|it| it.is_empty() || it.starts_with('/'))?;
            Some((rest.into(), text.clone()))
        };
        self.entries.iter().filter_map(below).collect()
    }

    fn take(&mut self, path: &str) -> Entries {
        let taken = self.tree_at(path);
        self.entries.retain(|whole, _| {
            !whole.strip_prefix(path).is_some_and(|rest| taken.contains_key(rest))
        });
        taken
    }
}

fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(at, _)| &path[..at])
}

/// Of two faults, a daemon may name either.
fn both<A, B, E>(one: Result<A, Vec<E>>, other: Result<B, Vec<E>>) -> Result<(A, B), Vec<E>> {
    match (one, other) {
        (Ok(one), Ok(other)) => Ok((one, other)),
        (one, other) => Err([one.err(), other.err()].into_iter().flatten().flatten().collect()),
    }
}
