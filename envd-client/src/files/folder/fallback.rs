//! A folder copy through standard calls alone.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eip_spec::types::*;
use futures_util::{StreamExt, TryStreamExt};
use tokio_util::io::SyncIoBridge;

use super::local::{Destination, Source};
use super::{FolderCopy, blocking, local_error};
use crate::Result;

pub(super) async fn upload(copy: &FolderCopy, source: Source, to: &str) -> Result<u64> {
    let (session, root) = (&copy.session, source.root.clone());
    let (mut skipped, mut files) = (0, Vec::new());
    for entry in blocking(move || Ok(source.entries().collect::<Vec<_>>())).await? {
        match entry.and_then(|(name, metadata)| {
            Some((name.into_os_string().into_string().ok()?, metadata))
        }) {
            Some((name, metadata)) if metadata.is_dir() => {
                session
                    .call(FileMkdir {
                        exist_ok: true,
                        ..FileMkdir::new(session.resolve(format!("{to}/{name}"))?)
                    })
                    .await?;
                // A link to a folder would pass for one, and lead out.
                let entry = FileStat {
                    follow_symlinks: name.is_empty(),
                    ..FileStat::new(session.resolve(format!("{to}/{name}"))?)
                };
                if session.call(entry).await?.info.kind != FileKind::Directory {
                    return Err(crate::Error::Invalid(format!(
                        "{to}/{name} is a link, and not a folder"
                    )));
                }
            }
            Some((name, metadata)) if metadata.is_file() => {
                files.push((name, metadata.mode() & 0o111 != 0))
            }
            _ => skipped += 1,
        }
    }
    let send = |(name, is_program): (String, bool)| {
        let from = root.join(&name);
        async move {
            let Ok(mut file) = tokio::fs::File::open(from).await else { return Ok(1) };
            let open =
                FileOpenWriter::new(session.resolve(format!("{to}/{name}"))?, WriteMode::Upsert);
            let mut writer = session
                .open_writer(FileOpenWriter { executable: Some(is_program), ..open })
                .await?;
            (copy.progress)(tokio::io::copy(&mut file, &mut writer).await.map_err(local_error)?, 0);
            writer.commit().await.map(|_| 0)
        }
    };
    futures_util::stream::iter(files)
        .map(send)
        .buffer_unordered(4)
        .try_fold(skipped, async |sum, one| Ok(sum + one))
        .await
}

pub(super) async fn download(copy: &FolderCopy, from: &str, to: PathBuf) -> Result<u64> {
    let (session, excluded) = (&copy.session, copy.filter()?);
    let find = FileFind {
        include_hidden: true,
        respect_git_ignore: copy.respects_git_ignore,
        ..FileFind::new(session.resolve(from)?, "*".into())
    };
    let entries = session.find(find).all().await?;
    let (mut destination, mut skipped) = (blocking(move || Destination::new(to)).await?, 0);
    for FileEntry { relative_path, info } in entries {
        if Path::new(&relative_path)
            .ancestors()
            .any(|path| !path.as_os_str().is_empty() && excluded.is_match(path))
        {
            continue;
        }
        let content = match info.kind {
            FileKind::File => Some(SyncIoBridge::new(session.open_file(info.path.as_str()).await?)),
            FileKind::Directory => None,
            _ => {
                skipped += 1;
                continue;
            }
        };
        let (name, mode) = (
            PathBuf::from(relative_path),
            if info.executable == Some(true) { 0o777 } else { 0o666 },
        );
        destination = blocking(move || {
            match content {
                Some(mut content) => destination.file(&name, mode, &mut content, |_| Ok(()))?,
                None => drop(destination.folder(&name)?),
            }
            Ok(destination)
        })
        .await?;
        (copy.progress)(info.size_bytes.unwrap_or(0), 0);
    }
    Ok(skipped)
}
