//! `eip cp` and `eip cat`.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use envd_client::spec::types::{ByteRange, FileKind, FileOpenReader, FileOpenWriter, WriteMode};
use envd_client::{ErrorType, FileReader, Session};
use futures_util::TryStreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::args::Cp;
use crate::output::{complain, raw};

pub(crate) async fn copy(session: &Session, args: Cp) -> Result<u8> {
    let is_folder = match remote(&args.source)? {
        Some(from) => session.stat(from).await?.kind == FileKind::Directory,
        None => args.source.is_dir(),
    };
    if is_folder {
        ensure!(args.recursive, "{:?} is a folder; add -r", args.source);
        return copy_folder(session, args).await;
    }
    let Cp { source, destination, .. } = args;
    match (remote(&source)?, remote(&destination)?) {
        (None, Some(to)) => upload(session, &source, to).await?,
        (Some(from), None) => download(session, from, destination).await?,
        (Some(from), Some(to)) => {
            session.copy(from, remote_target(session, Path::new(from), to).await?).await?;
        }
        (None, None) => bail!("one side must be in the environment; start its path with `:`"),
    }
    Ok(0)
}

/// As with `cp -r`, a folder that exists receives the source under its name, and `SOURCE/.` is its content.
async fn copy_folder(
    session: &Session,
    Cp { source, destination, exclude, gitignore, .. }: Cp,
) -> Result<u8> {
    let spelled = source.to_string_lossy();
    let name = spelled
        .strip_prefix(':')
        .unwrap_or(&spelled)
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .filter(|name| !matches!(*name, "" | "." | ".."));
    let (mut copy, bar) = (session.folder_copy(), progress(None));
    let shown = bar.downgrade();
    copy.respect_git_ignore(gitignore).on_progress(move |bytes, total| {
        let Some(bar) = shown.upgrade() else { return };
        if total > 0 && bar.length().is_none() {
            bar.set_length(total);
            bar.set_style(progress(Some(total)).style());
        }
        bar.inc(bytes);
    });
    exclude.into_iter().for_each(|glob| _ = copy.exclude(glob));
    let inside = async |to: &str| match name {
        Some(name) if session.stat(to).await.is_ok_and(|info| info.kind == FileKind::Directory) => {
            format!("{to}/{name}")
        }
        _ => to.into(),
    };
    let skipped = match (remote(&source)?, remote(&destination)?) {
        (None, Some(to)) => copy.upload(&source, inside(to).await).await?,
        (Some(from), None) => {
            copy.download(
                from,
                name.filter(|_| destination.is_dir())
                    .map_or(destination.clone(), |name| destination.join(name)),
            )
            .await?
        }
        (Some(_), Some(_)) => {
            bail!("to copy a folder within the environment, use `eip run -- cp -a`")
        }
        (None, None) => bail!("one side must be in the environment; start its path with `:`"),
    };
    drop(bar);
    ensure!(
        skipped == 0,
        "all was copied but {skipped} entries, which cannot be read or are of a kind that cannot be copied"
    );
    Ok(0)
}

pub(crate) async fn cat(session: &Session, paths: Vec<String>) -> Result<u8> {
    let (mut stdout, mut code) = (raw(io::stdout())?, 0);
    for path in paths {
        match open(session, &path).await {
            Ok(file) => save(file, &mut stdout, &ProgressBar::hidden()).await?,
            Err(error @ envd_client::Error::Remote(_)) => {
                complain(error);
                code = crate::FAILED;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(code)
}

/// The path in the environment, if `side` is there.
fn remote(side: &Path) -> Result<Option<&str>> {
    if !side.as_os_str().as_encoded_bytes().starts_with(b":") {
        return Ok(None);
    }
    let path = &side.to_str().context("a path in the environment must be UTF-8")?[1..];
    Ok(Some(if path.is_empty() { "." } else { path }))
}

/// As with `cp`, a folder receives the file under its own name.
async fn remote_target(session: &Session, source: &Path, to: &str) -> Result<String> {
    let is_folder = match session.stat(to).await {
        Ok(info) => info.kind == FileKind::Directory,
        Err(error) if error.error_type() == Some(ErrorType::NotFoundOrDenied) => false,
        Err(error) => return Err(error.into()),
    };
    if !is_folder {
        ensure!(!to.ends_with('/'), ":{to} is not a folder");
        return Ok(to.into());
    }
    let name = source.file_name().and_then(|name| name.to_str()).filter(|_| source != "-");
    Ok(format!(
        "{to}/{}",
        name.with_context(|| format!(":{to} is a folder; give the file a name"))?
    ))
}

async fn upload(session: &Session, source: &Path, to: &str) -> Result<()> {
    let cannot_read = || format!("cannot read {source:?}");
    let file = if source == "-" {
        raw(io::stdin())?
    } else {
        File::open(source).await.with_context(cannot_read)?
    };
    let metadata = file.metadata().await?;
    let is_program = metadata.is_file() && metadata.permissions().mode() & 0o111 != 0;
    let path = session.resolve(remote_target(session, source, to).await?)?;
    let limit = session.descriptor().limits.max_file_bytes;
    ensure!(
        metadata.len() <= limit,
        "{source:?} is over the environment's limit of {limit} bytes (max_file_bytes)"
    );

    let params = FileOpenWriter {
        executable: is_program.then_some(true),
        ..FileOpenWriter::new(path, WriteMode::Upsert)
    };
    let mut writer = session.open_writer(params).await?;
    let (mut file, progress) = (
        BufReader::with_capacity(1 << 20, file),
        progress(metadata.is_file().then_some(metadata.len())),
    );
    while let chunk @ [_, ..] = file.fill_buf().await.with_context(cannot_read)? {
        let len = writer.write(chunk).await?;
        file.consume(len);
        progress.inc(len as u64);
    }
    writer.commit().await?;
    Ok(())
}

/// Reads to the end of the file, and not only as far as its stated size, which is 0 in /proc.
async fn open(session: &Session, path: &str) -> envd_client::Result<FileReader> {
    let whole = FileOpenReader::new(session.resolve(path)?);
    let file = session.open_reader(whole.clone()).await?;
    if file.info().size_bytes != Some(0) {
        return Ok(file);
    }
    let range =
        ByteRange { offset: 0, length: Some(session.descriptor().limits.max_file_transfer_bytes) };
    session.open_reader(FileOpenReader { byte_range: Some(range), ..whole }).await
}

async fn download(session: &Session, from: &str, mut to: PathBuf) -> Result<()> {
    let file = open(session, from).await?;
    if to == Path::new("-") {
        return save(file, &mut raw(io::stdout())?, &ProgressBar::hidden()).await;
    }
    if to.is_dir() {
        to.push(session.resolve(from)?.path.file_name().context("the source has no name")?);
    }
    let progress = progress(file.info().size_bytes);
    let written = async {
        let old = fs::metadata(&to).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            // A device or a FIFO is written to, never replaced.
            return save(file, &mut File::options().write(true).open(&to).await?, &progress).await;
        }
        // Staged beside the destination, so that a failure leaves the old file whole.
        let to = fs::canonicalize(&to).or_else(|_| std::path::absolute(&to))?;
        let new_mode = if file.info().executable == Some(true) { 0o777 } else { 0o666 };
        let mode = old.as_ref().map_or(new_mode, |old| old.permissions().mode() & 0o777);
        let folder = to.parent().unwrap_or(&to);
        fs::metadata(folder)?;
        let staged = tempfile::Builder::new()
            .prefix(".eip-")
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(folder)?;
        let mut out = File::from(staged.as_file().try_clone()?);
        save(file, &mut out, &progress).await?;
        if let Some(old) = old {
            use std::os::unix::fs::{MetadataExt, fchown};
            _ = fchown(staged.as_file(), Some(old.uid()), Some(old.gid()));
            out.set_permissions(Permissions::from_mode(mode)).await?;
        }
        out.sync_all().await?;
        staged.persist(&to).map_err(|failure| failure.error)?;
        Ok(())
    };
    written.await.with_context(|| format!("cannot copy to {to:?}"))
}

async fn save(mut from: FileReader, to: &mut File, progress: &ProgressBar) -> Result<()> {
    while let Some(chunk) = from.try_next().await? {
        to.write_all(&chunk).await?;
        progress.inc(chunk.len() as u64);
    }
    Ok(to.flush().await?)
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
