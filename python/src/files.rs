//! Reading, searching and copying.

use std::path::PathBuf;
use std::sync::Arc;

use envd_client::spec::types::XFileGrep;
use envd_client::{Cause, Error, Pages, Result, Session};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) async fn read(session: Session, path: String, limit: u64) -> Result<Vec<u8>> {
    let mut file = session.open_to_end(&path).await?;
    let check = |size: u64| match size > limit {
        true => Err(Error::Local(format!("larger than {limit} bytes"), Some(Cause::TooLarge))),
        false => Ok(()),
    };
    check(file.info().size_bytes.unwrap_or(0))?;
    let mut content = Vec::new();
    while let Some(chunk) = file.try_next().await? {
        content.extend_from_slice(&chunk);
        check(content.len() as u64)?;
    }
    Ok(content)
}

/// The first `limit` results as JSON, with whether there are more, and what was passed over.
pub(crate) async fn gather<T>(mut pages: Pages<T>, limit: Option<usize>) -> Result<String>
where
    T: Serialize + Send + 'static,
{
    let (items, has_more) = first(&mut pages, limit).await?;
    Ok(json!([items, has_more, pages.skips().sentences(str::to_owned)]).to_string())
}

/// Likewise, for lines.
pub(crate) async fn grep(
    session: Session,
    params: XFileGrep,
    limit: Option<usize>,
) -> Result<String> {
    let mut pages = session.grep(params);
    let lines = (&mut pages).map_ok(|file| {
        stream::iter(file.lines).map(move |line| Ok((file.relative_path.clone(), line)))
    });
    let (items, has_more) = first(lines.try_flatten(), limit).await?;
    Ok(json!([items, has_more, pages.skips().sentences(str::to_owned)]).to_string())
}

async fn first<T>(
    all: impl Stream<Item = Result<T>>,
    limit: Option<usize>,
) -> Result<(Vec<T>, bool)> {
    let limit = limit.unwrap_or(usize::MAX);
    let mut items: Vec<_> = all.take(limit.saturating_add(1)).try_collect().await?;
    let has_more = items.len() > limit;
    items.truncate(limit);
    Ok((items, has_more))
}

#[derive(Clone, Deserialize)]
pub(crate) struct Transfer {
    here: PathBuf,
    there: String,
    is_upload: bool,
    is_folder: bool,
    exclude: Vec<String>,
    git_ignore: bool,
}

impl Transfer {
    /// Gives a sentence for each entry that was left out.
    pub(crate) async fn run(self, session: Session) -> Result<Vec<String>> {
        let Self { here, there, .. } = &self;
        match (self.is_folder, self.is_upload) {
            (true, _) => return self.copy_folder(session).await,
            (false, false) => session.download(there, here, drop).await?,
            (false, true) => {
                let unopened =
                    |cause: std::io::Error| Error::Local(format!("{here:?}: {cause}"), None);
                let file = tokio::fs::File::open(here).await.map_err(unopened)?;
                session.upload(file, there, drop).await?;
            }
        }
        Ok(Vec::new())
    }

    async fn copy_folder(self, session: Session) -> Result<Vec<String>> {
        let (mut copy, skipped) = (session.folder_copy(), Arc::new(Mutex::new(Vec::new())));
        let told = skipped.clone();
        copy.on_skip(move |path, why| told.lock().push(format!("{}: {why}", path.display())));
        copy.respect_git_ignore(self.git_ignore);
        for glob in self.exclude {
            copy.exclude(glob);
        }
        let count = match self.is_upload {
            true => copy.upload(self.here, self.there).await?,
            false => copy.download(self.there, self.here).await?,
        };
        let mut skipped = std::mem::take(&mut *skipped.lock());
        let unnamed = count.saturating_sub(skipped.len() as u64);
        skipped.extend((unnamed > 0).then(|| format!("and {unnamed} more")));
        Ok(skipped)
    }
}
