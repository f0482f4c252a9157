//! `eip cp` and `eip cat`.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use envd_client::spec::types::FileKind;
use envd_client::{Error, ErrorType, FileReader, Session};
use futures_util::TryStreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::fs::File;
use tokio::io::AsyncWriteExt;

use crate::args::Cp;
use crate::output::{complain, raw};

pub(crate) const ONE_SIDE: &str = "one side must be in the environment; start its path with `:`";

/// A source or a destination.
#[derive(Clone)]
pub(crate) enum Side {
    /// `-`, for stdin or stdout.
    Standard,
    Here(PathBuf),
    There(String),
}

impl Side {
    pub(crate) async fn parse(session: &Session, typed: &Path) -> Result<Self> {
        match typed.as_os_str().as_bytes() {
            b"-" => Ok(Self::Standard),
            b":" => Ok(Self::There(".".into())),
            [b':', path @ ..] => {
                let path = str::from_utf8(path).ok();
                let path = path.context("a path in the environment must be UTF-8")?;
                Ok(Self::There(session.expand_home(path).await?))
            }
            _ => Ok(Self::Here(typed.into())),
        }
    }

    /// What it is called in a folder that receives it. `FOLDER/.` has no name, and stands for its content.
    fn name(&self) -> Option<&OsStr> {
        let spelled = match self {
            Self::Standard => return None,
            Self::Here(path) => path.as_os_str().as_bytes(),
            Self::There(path) => path.as_bytes(),
        };
        let last = spelled.rsplit(|&byte| byte == b'/').find(|part| !part.is_empty());
        last.filter(|&name| name != b"." && name != b"..").map(OsStr::from_bytes)
    }

    fn join(&self, name: &OsStr) -> Result<Self> {
        Ok(match self {
            Self::Standard => Self::Standard,
            Self::Here(folder) => Self::Here(folder.join(name)),
            Self::There(folder) => {
                let not_utf8 = || format!("{name:?} is not UTF-8; give its copy a name");
                Self::There(format!("{folder}/{}", name.to_str().with_context(not_utf8)?))
            }
        })
    }

    async fn is_folder(&self, session: &Session) -> Result<bool> {
        match self {
            Self::Standard => Ok(false),
            Self::Here(path) => Ok(path.is_dir()),
            Self::There(path) => match session.stat(path).await {
                Err(error) if error.error_type() == Some(ErrorType::NotFoundOrDenied) => Ok(false),
                found => Ok(found?.kind == FileKind::Directory),
            },
        }
    }
}

/// As with `cp`, a folder receives each source under its own name, and one that fails stops no other.
pub(crate) async fn copy(session: &Session, args: Cp) -> Result<u8> {
    let destination = Side::parse(session, &args.destination).await?;
    let is_into = destination.is_folder(session).await?;
    ensure!(
        is_into || args.sources.len() == 1,
        "{:?} is not a folder, so it cannot take several sources",
        args.destination
    );
    let mut made = HashSet::new();
    let mut code = 0;
    for typed in &args.sources {
        let one = async {
            let source = Side::parse(session, typed).await?;
            let is_folder = source.is_folder(session).await?;
            let target = match source.name() {
                Some(name) if is_into => {
                    ensure!(
                        made.insert(name.to_owned()) || is_folder,
                        "{typed:?} would overwrite the {name:?} that was just copied"
                    );
                    destination.join(name)?
                }
                None if is_into && !is_folder => {
                    bail!("{:?} is a folder; give the file a name", args.destination)
                }
                _ => destination.clone(),
            };
            if is_folder {
                ensure!(args.recursive, "{typed:?} is a folder; add -r");
                return copy_folder(session, source, target, &args).await;
            }
            copy_file(session, source, target).await
        };
        match one.await {
            Err(error) if args.sources.len() > 1 && !is_outage(&error) => {
                complain(format_args!("{error:#}"));
                code = crate::FAILED;
            }
            copied => copied?,
        }
    }
    Ok(code)
}

/// Whether each further source would fail too, and only after a wait.
fn is_outage(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Connection(_) | Error::UnknownOutcome { .. }))
}

async fn copy_file(session: &Session, source: Side, target: Side) -> Result<()> {
    if let Side::There(to) = &target {
        ensure!(!to.ends_with('/'), ":{to} is not a folder");
    }
    match (source, target) {
        (Side::Standard, Side::There(to)) => upload(session, raw(io::stdin())?, &to).await,
        (Side::Here(from), Side::There(to)) => {
            let unreadable =
                |cause| anyhow!("cannot read {from:?}: {}", eip_files::in_words(&cause));
            upload(session, File::open(&from).await.map_err(unreadable)?, &to).await
        }
        (Side::There(from), Side::Standard) => print(session.open_to_end(from).await?).await,
        (Side::There(from), Side::Here(to)) => {
            let bar = progress(session.stat(&from).await?.size_bytes);
            Ok(session.download(from, to, |received| bar.set_position(received)).await?)
        }
        (Side::There(from), Side::There(to)) => Ok(session.save_copy(from, to).await.map(drop)?),
        _ => bail!(ONE_SIDE),
    }
}

async fn upload(session: &Session, file: File, to: &str) -> Result<()> {
    let metadata = file.metadata().await?;
    let bar = progress(metadata.is_file().then_some(metadata.len()));
    session.upload(file, to, |sent| bar.set_position(sent)).await?;
    Ok(())
}

async fn copy_folder(session: &Session, source: Side, target: Side, args: &Cp) -> Result<()> {
    let mut copy = session.folder_copy();
    let bar = progress(None);
    let shown = bar.downgrade();
    copy.respect_git_ignore(args.gitignore).on_progress(move |bytes, total| {
        let Some(bar) = shown.upgrade() else { return };
        if total > 0 && bar.length().is_none() {
            bar.set_length(total);
            bar.set_style(progress(Some(total)).style());
        }
        bar.inc(bytes);
    });
    for glob in &args.exclude {
        copy.exclude(glob);
    }
    let root = match &source {
        Side::Here(path) => path.clone(),
        Side::There(path) => format!(":{path}").into(),
        Side::Standard => PathBuf::new(),
    };
    let hidden = bar.downgrade();
    copy.on_skip(move |relative, reason| {
        hidden.upgrade().inspect(ProgressBar::finish_and_clear);
        complain(format_args!("skipped {:?}: {reason}", root.join(relative)));
    });
    let skipped = match (source, target) {
        (Side::Here(from), Side::There(to)) => copy.upload(from, to).await?,
        (Side::There(from), Side::Here(to)) => copy.download(from, to).await?,
        (Side::There(_), Side::There(_)) => {
            bail!("to copy a folder within the environment, use `eip run -- cp -a`")
        }
        (Side::There(_), Side::Standard) => {
            bail!("a folder cannot go to stdout; use `eip run -- tar -c FOLDER`")
        }
        _ => bail!(ONE_SIDE),
    };
    let entries = if skipped == 1 { "entry" } else { "entries" };
    ensure!(skipped == 0, "all was copied but {skipped} {entries}");
    Ok(())
}

pub(crate) async fn cat(session: &Session, paths: Vec<String>) -> Result<u8> {
    let mut code = 0;
    for path in paths {
        match session.open_to_end(&path).await {
            Ok(file) => print(file).await?,
            Err(error @ Error::Remote(_)) => {
                complain(error);
                code = crate::FAILED;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(code)
}

pub(crate) async fn print(mut file: FileReader) -> Result<()> {
    let mut stdout = raw(io::stdout())?;
    while let Some(chunk) = file.try_next().await? {
        stdout.write_all(&chunk).await?;
    }
    Ok(stdout.flush().await?)
}

/// It draws only on a terminal, and leaves nothing behind.
fn progress(len: Option<u64>) -> ProgressBar {
    let (bar, template) = match len {
        Some(len) => {
            (ProgressBar::new(len), "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
        }
        None => (ProgressBar::no_length(), "{spinner} {bytes} {bytes_per_sec}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
