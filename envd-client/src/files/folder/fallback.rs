//! A folder copy through standard calls. The environment's shell sees to links, modes and times.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use eip_files::in_words;
use eip_spec::types::*;
use eip_spec::{ErrorType, Timestamp};
use futures_util::{StreamExt, TryStreamExt};
use tar::{EntryType, Header};
use tokio::io::BufReader;
use tokio_util::io::SyncIoBridge;

use super::source::Source;
use super::{FolderCopy, Skipped};
use crate::files::here::at;
use crate::files::plain::PATIENCE;
use crate::files::save;
use crate::{Cause, Error, Result, Session, tasks};

const SCRIPT_BYTES: usize = 32 << 10;

/// A local entry.
struct Item {
    name: String,
    metadata: Metadata,
    target: Option<String>,
}

impl Item {
    fn read(root: &Path, relative: &Path) -> Result<Self, String> {
        let name = relative.to_str().ok_or("this daemon takes no name that is not UTF-8")?.into();
        let path = root.join(relative);
        let metadata = fs::symlink_metadata(&path).map_err(|cause| in_words(&cause))?;
        if !metadata.is_symlink() {
            let is_fit = metadata.is_file() || metadata.is_dir();
            let item = is_fit.then_some(Self { name, metadata, target: None });
            return item.ok_or_else(|| UNFIT.into());
        }
        let target = fs::read_link(&path).map_err(|cause| in_words(&cause))?;
        let target = target.to_str().ok_or("this daemon takes no link that is not UTF-8")?;
        Ok(Self { name, metadata, target: Some(target.into()) })
    }

    /// The commands that give its copy at `path` what the standard calls cannot.
    fn finish(&self, path: &FilePath, is_new: bool) -> String {
        let path = quoted(path.as_str());
        let first = match &self.target {
            Some(target) => format!("rm -f {path} && ln -s -- {} {path} &&", quoted(target)),
            None if is_new => format!("chmod {:o} {path} &&", self.metadata.mode() & 0o777),
            None => String::new(),
        };
        let seconds = Duration::from_secs(self.metadata.mtime().max(0).unsigned_abs());
        let time = format!("{:.19}", Timestamp::from(SystemTime::UNIX_EPOCH + seconds));
        let (minutes, seconds) = time.rsplit_once(':').unwrap_or_default();
        let minutes = minutes.replace(['-', 'T', ':'], "");
        format!("{first} TZ=UTC0 touch -h -t {minutes}.{seconds} {path}")
    }
}

const UNFIT: &str = "it is no file, folder or symbolic link";
const NO_LINKS: &str = "it is a link, and this daemon runs no commands";

pub(super) async fn upload(
    copy: &FolderCopy,
    source: Source,
    to: &str,
    skipped: &mut Skipped,
) -> Result<()> {
    let session = &copy.session;
    let root = source.root.clone();
    let list = tasks::blocking(move || {
        let mut items = Vec::from_iter(Item::read(&source.root, "".as_ref()));
        let mut take =
            |relative: &Path| Item::read(&source.root, relative).map(|it| items.push(it));
        let skipped = source.visit(|relative| Ok(take(relative).err()));
        Ok((items, skipped.map_err(at(&source.root))?))
    });
    let items;
    (items, *skipped) = list.await?;
    let there = |item: &Item| session.resolve(format!("{to}/{}", item.name));

    let mut new_folders = Vec::new();
    for item in items.iter().filter(|item| item.metadata.is_dir()) {
        if make_folder(session, there(item)?, item.name.is_empty()).await? {
            new_folders.push(item);
        }
    }
    let send = |item| send_file(copy, &root, item, there(item));
    let files: Vec<_> = items.iter().filter(|item| item.metadata.is_file()).map(send).collect();
    let sent: Vec<_> = futures_util::stream::iter(files).buffer_unordered(4).try_collect().await?;

    let mut unfinished = Vec::new();
    for (item, outcome) in sent {
        match outcome {
            Ok(is_new) => unfinished.push((item, is_new)),
            Err(reason) => skipped.add(&item.name, reason),
        }
    }
    let links = items.iter().filter(|item| item.target.is_some());
    if !session.has_shell() {
        links.for_each(|link| skipped.add(&link.name, NO_LINKS));
        return Err(lost("times and modes"));
    }
    // Folders come last, and the deepest first: filling one changes its time, and needs its rights.
    unfinished.extend(links.chain(new_folders.into_iter().rev()).map(|item| (item, true)));
    let mut commands = Vec::new();
    for &(item, is_new) in &unfinished {
        commands.push(item.finish(&there(item)?, is_new));
    }
    for ((item, _), said) in unfinished.iter().zip(run_each(session, &commands).await?) {
        if said.is_none() {
            let lost = if item.target.is_some() { "link" } else { "mode or time" };
            skipped.add(&item.name, format!("a command could not keep its {lost}"));
        }
    }
    Ok(())
}

/// Tells whether it is new.
async fn make_folder(session: &Session, path: FilePath, is_root: bool) -> Result<bool> {
    match session.call(FileStat { path: path.clone(), follow_symlinks: is_root }).await {
        Ok(found) if found.info.kind == FileKind::Directory => Ok(false),
        // A link to a folder would lead out.
        Ok(_) => {
            let why = format!("{} is not a folder", path.as_str());
            Err(eip_spec::Error::new(ErrorType::Denied, why)
                .with_cause(Cause::NotADirectory)
                .into())
        }
        Err(_) => session.call(FileMkdir::new(path)).await.map(|_| true),
    }
}

/// Tells whether the file is new, or why it was skipped.
async fn send_file<'a>(
    copy: &FolderCopy,
    root: &Path,
    item: &'a Item,
    path: Result<FilePath>,
) -> Result<(&'a Item, Result<bool, String>)> {
    let session = &copy.session;
    let path = path?;
    let file = match tokio::fs::File::open(root.join(&item.name)).await {
        Ok(file) => file,
        Err(cause) => return Ok((item, Err(in_words(&cause)))),
    };
    let old = session.call(FileStat { path: path.clone(), follow_symlinks: false }).await;
    let old = old.ok().map(|old| old.info.kind);
    if old == Some(FileKind::Symlink) {
        session.call(FileRemove::new(path.clone(), FileKind::Symlink)).await?;
    }
    let is_new = old != Some(FileKind::File);
    let source = save::Source { content: Box::new(BufReader::new(file)), progress: &|_| {} };
    let sent = match is_new {
        true => session.send_plainly(path, item.metadata.mode() & 0o777, source).await,
        false => session.save_from(XFileOpenWriter::new(path), source).await,
    };
    (copy.progress)(item.metadata.len(), 0);
    Ok((item, unless_refused(sent)?.map(|_| is_new)))
}

/// Gathers the folder in a local archive.
pub(super) async fn download(
    copy: &FolderCopy,
    from: &str,
    spool: fs::File,
    skipped: &mut Skipped,
) -> Result<()> {
    let session = &copy.session;
    let entries = list(copy, from, skipped).await?;
    let ask = |entry: &FileEntry| {
        let path = quoted(entry.info.path.as_str());
        match entry.info.kind {
            FileKind::Symlink => format!("readlink {path}"),
            _ => format!("{{ stat -Lc %a {path} || stat -Lf %Lp {path}; }}"),
        }
    };
    let answers = match session.has_shell() {
        true => run_each(session, &entries.iter().map(ask).collect::<Vec<_>>()).await?,
        false => vec![None; entries.len()],
    };
    let mut archive = tar::Builder::new(spool);
    for (FileEntry { relative_path, info }, answer) in entries.into_iter().zip(answers) {
        let name = Path::new(".").join(&relative_path);
        let is_link = info.kind == FileKind::Symlink;
        let is_folder = info.kind == FileKind::Directory;
        let bits = answer.as_deref().and_then(|bits| u32::from_str_radix(bits, 8).ok());
        match answer {
            None if is_link && !session.has_shell() => skipped.add(&relative_path, NO_LINKS),
            None if is_link => skipped.add(&relative_path, "a command could not read its link"),
            _ if bits.is_none() && !is_link && session.has_shell() => {
                skipped.add(&relative_path, "a command could not read its mode, so it is private");
            }
            _ => {}
        }
        let mut header = Header::new_gnu();
        let private = if is_folder || info.executable == Some(true) { 0o700 } else { 0o600 };
        header.set_mode(bits.unwrap_or(private));
        let modified = info.modified_at.map_or_else(SystemTime::now, SystemTime::from);
        header.set_mtime(
            modified.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_secs()),
        );
        header.set_size(0);
        let mut content = None;
        if info.kind == FileKind::File {
            match unless_refused(session.open_file(info.path.as_str()).await)? {
                Ok(reader) => content = Some(SyncIoBridge::new(reader)),
                Err(reason) => skipped.add(&relative_path, reason),
            }
        }
        archive = tasks::blocking(move || {
            let added = match (content, answer.filter(|_| is_link)) {
                (Some(mut content), _) => {
                    header.set_entry_type(EntryType::Regular);
                    archive.append_writer(&mut header, &name).and_then(|mut entry| {
                        io::copy(&mut content, &mut entry).and_then(|_| entry.finish())
                    })
                }
                (_, Some(target)) => {
                    header.set_entry_type(EntryType::Symlink);
                    archive.append_link(&mut header, &name, target)
                }
                _ if is_folder => {
                    header.set_entry_type(EntryType::Directory);
                    archive.append_data(&mut header, &name, io::empty())
                }
                _ => Ok(()),
            };
            added.map(|()| archive).map_err(at(&name))
        })
        .await?;
        (copy.progress)(info.size_bytes.unwrap_or(0), 0);
    }
    tasks::blocking(move || archive.finish().map_err(at(&PathBuf::from(".")))).await
}

/// The folder itself, and then each file, folder and link that is to be copied.
async fn list(copy: &FolderCopy, from: &str, skipped: &mut Skipped) -> Result<Vec<FileEntry>> {
    let session = &copy.session;
    let excluded = copy.filter()?;
    let root = session.stat(from).await?;
    let mut found = session.find(FileFind {
        include_hidden: true,
        respect_git_ignore: copy.respects_git_ignore,
        ..FileFind::new(root.path.clone(), "*".into())
    });
    let mut entries = vec![FileEntry { relative_path: String::new(), info: root }];
    let mut filled = HashSet::new();
    while let Some(entry) = found.try_next().await? {
        let path = Path::new(&entry.relative_path);
        filled.extend(path.parent().map(Path::to_owned));
        match entry.info.kind {
            _ if path.ancestors().any(|path| path != "" && excluded.is_match(path)) => {}
            FileKind::Other => skipped.add(path, UNFIT),
            _ => entries.push(entry),
        }
    }
    if let omitted @ 1.. = found.omitted() {
        skipped.add(
            ".",
            format!("this daemon cannot name its entries that are not UTF-8 ({omitted})"),
        );
        skipped.count += omitted - 1;
    }
    // A search passes over a folder that it cannot read, as if that were empty.
    for FileEntry { relative_path, info } in &entries {
        if info.kind == FileKind::Directory && !filled.contains(Path::new(relative_path)) {
            let look = FileList { max_results: 1, ..FileList::new(info.path.clone()) };
            if let Err(reason) = unless_refused(session.call(look).await)? {
                skipped.add(relative_path, reason);
            }
        }
    }
    Ok(entries)
}

/// Tells a refusal of one entry from a failure of the whole copy.
fn unless_refused<T>(result: Result<T>) -> Result<Result<T, String>> {
    const REFUSALS: [ErrorType; 3] =
        [ErrorType::Denied, ErrorType::NotFoundOrDenied, ErrorType::Unsupported];
    match result {
        Err(Error::Remote(error)) if REFUSALS.contains(&error.kind()) => Ok(Err(error.message)),
        result => result.map(Ok),
    }
}

pub(super) fn lost(what: &str) -> Error {
    Error::Invalid(format!(
        "the files were copied, but their {what} were lost: this daemon has no archives, and runs no commands"
    ))
}

/// Runs commands, many to a script. Gives the line that each printed, unless it failed.
async fn run_each(session: &Session, commands: &[String]) -> Result<Vec<Option<String>>> {
    let mut answers = HashMap::new();
    let mut script = String::new();
    for (number, command) in commands.iter().enumerate() {
        // The dot keeps the shell from taking more than one line ending away.
        script += &format!("said=$({command} && echo .) && printf '\\0%s %s' {number} \"$said\"\n");
        if script.len() < SCRIPT_BYTES && number + 1 < commands.len() {
            continue;
        }
        let output = session.shell(std::mem::take(&mut script)).timeout(PATIENCE).output().await?;
        answers.extend(output.stdout.split(|&byte| byte == 0).skip(1).filter_map(|answer| {
            let (number, said) = str::from_utf8(answer).ok()?.strip_suffix('.')?.split_once(' ')?;
            Some((
                number.parse::<usize>().ok()?,
                said.strip_suffix('\n').unwrap_or(said).to_owned(),
            ))
        }));
    }
    Ok((0..commands.len()).map(|number| answers.remove(&number)).collect())
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
