//! Listings as streams.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use eip_spec::types::{
    FileEntry, FileFind, FileList, FileListResult, FileSearch, SearchMatch, SkipReason, Skipped,
    XFileFind, XFileSearch,
};
use eip_spec::{Call, Method};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::Skips;
use crate::{Error, Result, Session};

/// Each page costs a round trip, so pages grow quickly, up to this.
const LARGEST_PAGE: u32 = 10_000;

/// Every result of a listing from its `offset` on, fetched page by page as it is read.
///
/// `max_results` sizes only the first page. Where the daemon has cursors, each page goes on where the
/// last one ended. Elsewhere each page is a new look from the top, so an entry that comes or goes
/// meanwhile can make another appear twice or not at all.
#[must_use = "nothing is fetched until it is read"]
pub struct Pages<T> {
    items: Items<T>,
    skips: Arc<Mutex<Skips>>,
}

pub(super) type Items<T> = BoxStream<'static, Result<T>>;

impl Session {
    /// Lists a folder's children.
    pub fn list(&self, params: FileList) -> Pages<FileEntry> {
        let FileList { offset, max_results, include_hidden, .. } = params;
        let all = FileFind::new(params.path.clone(), "*".into());
        let find = FileFind { offset, max_results, include_hidden, recursive: false, ..all };
        Pages::new(self, Method::XFileFind, |pager, has_cursors| match has_cursors {
            true => pager.entries(XFileFind::new(find)),
            false => pager.by_offset(params, |it| (&mut it.offset, &mut it.max_results), entries),
        })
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
        self.find_with(XFileFind::new(params))
    }

    /// Likewise, by all of Git's rules or through links to files. A daemon without the extension
    /// `x.file.find` obeys `.gitignore` files alone, and follows no link.
    pub fn find_with(&self, params: XFileFind) -> Pages<FileEntry> {
        Pages::new(self, Method::XFileFind, |pager, has_cursors| match has_cursors {
            true => pager.entries(params),
            false => {
                pager.by_offset(params.find, |it| (&mut it.offset, &mut it.max_results), entries)
            }
        })
    }

    /// Finds the lines that match, in one file or below a folder. As the standard has it, only UTF-8
    /// files of up to `max_file_bytes` are searched. `Session::grep` searches the others too.
    pub fn search(&self, params: FileSearch) -> Pages<SearchMatch> {
        Pages::new(self, Method::XFileSearch, |pager, has_cursors| match has_cursors {
            true => pager.by_cursor(
                XFileSearch::new(params),
                |it| (&mut it.cursor, &mut it.search.max_results),
                |page| (page.matches, page.skipped, page.next_cursor),
            ),
            false => pager.matches_by_offset(params),
        })
    }
}

fn entries(page: FileListResult) -> (Vec<FileEntry>, bool, u64) {
    (page.entries, page.has_more, page.omitted_unrepresentable_entries)
}

/// Turns the pages of a method into one stream, and notes what they say was passed over.
#[derive(Clone)]
pub(super) struct Pager {
    pub(super) session: Session,
    skips: Arc<Mutex<Skips>>,
}

/// A page's items, what it passed over, and its cursor.
type CursorPage<T> = (Vec<T>, Vec<Skipped>, Option<String>);

impl Pager {
    fn entries(self, params: XFileFind) -> Items<FileEntry> {
        self.by_cursor(
            params,
            |it| (&mut it.cursor, &mut it.find.max_results),
            |page| (page.entries, page.skipped, page.next_cursor),
        )
    }

    pub(super) fn matches_by_offset(self, params: FileSearch) -> Items<SearchMatch> {
        self.skips.lock().are_untold = true;
        self.by_offset(
            params,
            |it| (&mut it.offset, &mut it.max_results),
            |page| (page.matches, page.has_more, page.omitted_unrepresentable_entries),
        )
    }

    pub(super) fn by_cursor<P: Call + Clone, T: Send + 'static>(
        self,
        params: P,
        window: fn(&mut P) -> (&mut Option<String>, &mut u32),
        split: fn(P::Result) -> CursorPage<T>,
    ) -> Items<T> {
        self.unfold(params, move |params, page, skips| {
            let (items, skipped, next) = split(page);
            skipped.into_iter().for_each(|skipped| skips.add(skipped));
            let (cursor, size) = window(params);
            if next.is_some() && next == *cursor {
                return Err(Error::protocol(
                    "a page ends where it began, and says that more follow",
                ));
            }
            *cursor = next;
            *size = grown(*size);
            Ok((items, cursor.is_some()))
        })
    }

    fn by_offset<P: Call + Clone, T: Send + 'static>(
        self,
        params: P,
        window: fn(&mut P) -> (&mut u64, &mut u32),
        split: fn(P::Result) -> (Vec<T>, bool, u64),
    ) -> Items<T> {
        self.unfold(params, move |params, page, skips| {
            let (items, has_more, omitted) = split(page);
            skips.raise_omitted(omitted);
            if has_more && items.is_empty() {
                return Err(Error::protocol("a page is empty, and says that more follow"));
            }
            let (offset, size) = window(params);
            *offset = offset.saturating_add(items.len() as u64);
            *size = grown(*size);
            Ok((items, has_more))
        })
    }

    /// `turn` takes a page, moves the params on, and tells whether another page follows.
    fn unfold<P: Call + Clone, T: Send + 'static>(
        self,
        params: P,
        turn: impl Fn(&mut P, P::Result, &mut Skips) -> Result<(Vec<T>, bool)> + Copy + Send + 'static,
    ) -> Items<T> {
        let pages = stream::try_unfold(Some((self, params)), move |next| async move {
            let Some((pager, mut params)) = next else { return Ok::<_, Error>(None) };
            let page = pager.session.call(params.clone()).await?;
            let (items, has_more) = turn(&mut params, page, &mut pager.skips.lock())?;
            Ok(Some((stream::iter(items).map(Ok), has_more.then_some((pager, params)))))
        });
        pages.try_flatten().boxed()
    }
}

fn grown(size: u32) -> u32 {
    size.saturating_mul(10).min(LARGEST_PAGE)
}

impl<T: Send + 'static> Pages<T> {
    /// `start` is told whether the daemon offers `extension`.
    pub(super) fn new(
        session: &Session,
        extension: Method,
        start: impl FnOnce(Pager, bool) -> Items<T> + Send + 'static,
    ) -> Self {
        let pager = Pager { session: session.clone(), skips: Arc::default() };
        let skips = pager.skips.clone();
        let items = stream::once(async move {
            let is_offered = pager.session.device().offers(extension).await?;
            Ok::<_, Error>(start(pager, is_offered))
        });
        Self { items: items.try_flatten().fuse().boxed(), skips }
    }

    /// How many names the daemon has left out so far, because they are not UTF-8.
    pub fn omitted(&self) -> u64 {
        self.skips.lock().count(SkipReason::NameNotUtf8)
    }

    /// All that the daemon has passed over so far.
    pub fn skips(&self) -> Skips {
        self.skips.lock().clone()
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
