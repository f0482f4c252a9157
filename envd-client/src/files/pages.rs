//! Listings as streams.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};

use eip_spec::Call;
use eip_spec::types::{FileEntry, FileFind, FileList, FileSearch, SearchMatch};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};

use crate::{Error, Result, Session};

/// The daemon starts each page from the top, so pages grow quickly, up to this.
const LARGEST_PAGE: u32 = 10_000;

/// Every result of a listing from its `offset` on, fetched page by page as it is read.
///
/// `max_results` sizes only the first page. Each page is a new look, so an entry that comes or goes
/// meanwhile can make another appear twice or not at all.
#[must_use = "nothing is fetched until it is read"]
pub struct Pages<T> {
    items: BoxStream<'static, Result<T>>,
    omitted: Arc<AtomicU64>,
}

impl Session {
    /// Lists a folder's children.
    pub fn list(&self, params: FileList) -> Pages<FileEntry> {
        Pages::new(
            self.clone(),
            params,
            |list| (&mut list.offset, &mut list.max_results),
            |page| (page.entries, page.has_more, page.omitted_unrepresentable_entries),
        )
    }

    /// Finds the entries below a folder that match a glob.
    ///
    /// ```
    /// use envd_client::spec::types::FileFind;
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let engine = eip_envd::Engine::start(eip_envd::Config::default())?;
    /// # let session = envd_client::Device::connect(envd_client::Endpoint::pipe(engine.connect())).await?.open_session().await?;
    ///
    /// let found = session.find(FileFind::new(session.resolve("src")?, "**/pages.rs".into())).all().await?;
    /// assert_eq!(found[0].relative_path, "files/pages.rs");
    /// # Ok(()) }
    /// ```
    pub fn find(&self, params: FileFind) -> Pages<FileEntry> {
        Pages::new(
            self.clone(),
            params,
            |find| (&mut find.offset, &mut find.max_results),
            |page| (page.entries, page.has_more, page.omitted_unrepresentable_entries),
        )
    }

    /// Finds the lines that match, in one file or below a folder.
    pub fn search(&self, params: FileSearch) -> Pages<SearchMatch> {
        Pages::new(
            self.clone(),
            params,
            |search| (&mut search.offset, &mut search.max_results),
            |page| (page.matches, page.has_more, page.omitted_unrepresentable_entries),
        )
    }
}

impl<T: Send + 'static> Pages<T> {
    fn new<P: Call + Clone>(
        session: Session,
        params: P,
        window: fn(&mut P) -> (&mut u64, &mut u32),
        items: fn(P::Result) -> (Vec<T>, bool, u64),
    ) -> Self {
        let omitted = Arc::new(AtomicU64::new(0));
        let pages =
            stream::try_unfold(Some((session, params, omitted.clone())), move |next| async move {
                let Some((session, mut params, omitted)) = next else { return Ok(None) };
                let (items, has_more, omitted_so_far) = items(session.call(params.clone()).await?);
                omitted.fetch_max(omitted_so_far, Relaxed);
                if has_more && items.is_empty() {
                    return Err(Error::protocol("a page is empty, and says that more follow"));
                }
                let (offset, size) = window(&mut params);
                (*offset, *size) = (
                    offset.saturating_add(items.len() as u64),
                    size.saturating_mul(10).min(LARGEST_PAGE),
                );
                Ok(Some((
                    stream::iter(items).map(Ok),
                    has_more.then_some((session, params, omitted)),
                )))
            });
        Self { items: pages.try_flatten().fuse().boxed(), omitted }
    }

    /// How many names the daemon has left out so far, because they are not UTF-8.
    pub fn omitted(&self) -> u64 {
        self.omitted.load(Relaxed)
    }

    /// The next result, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<T>> {
        self.items.try_next().await
    }

    /// All the remaining results.
    pub async fn all(self) -> Result<Vec<T>> {
        self.items.try_collect().await
    }
}

impl<T> Stream for Pages<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<T>>> {
        self.items.poll_next_unpin(cx)
    }
}

impl<T> fmt::Debug for Pages<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Pages")
    }
}
