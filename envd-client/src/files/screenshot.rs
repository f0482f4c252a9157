//! Pictures of the desktop, which are downloaded like files.

use std::fmt;

use eip_spec::Call;
use eip_spec::types::{ComputerObserve, ComputerZoom, Observation, ZoomImage};

use super::again::Attempts;
use super::reader::Download;
use crate::{Error, Result, Session};

/// Four times what the protocol allows.
const MAX_BYTES: usize = 16 << 20;

/// A picture of a screen.
#[derive(Clone)]
#[non_exhaustive]
pub struct Screenshot<About = Observation> {
    /// Its size, and the id by which a click or a zoom names it.
    pub about: About,
    /// The whole file.
    pub jpeg: Vec<u8>,
}

impl Session {
    /// Takes a picture of a screen. [`ComputerObserve::new`] means the primary one, in at most 1280 pixels
    /// on a side. The other methods of the desktop need only [`Session::call`].
    pub async fn screenshot(&self, params: ComputerObserve) -> Result<Screenshot> {
        self.picture(params, |result| (result.observation, result.reader)).await
    }

    /// Takes a new picture of a region of an earlier one, with the screen's own detail.
    pub async fn zoom(&self, params: ComputerZoom) -> Result<Screenshot<ZoomImage>> {
        self.picture(params, |result| (result.image, result.reader)).await
    }

    /// After a cut it takes another picture.
    async fn picture<P: Call + Clone, About>(
        &self,
        params: P,
        split: fn(P::Result) -> (About, String),
    ) -> Result<Screenshot<About>> {
        let attempt = || async {
            let (result, route) = self.open_transfer(params.clone()).await?;
            let ((about, reader), mut jpeg) = (split(result), Vec::new());
            let mut download = Download::of_picture(route.to(&reader)?);
            let mut chunks = download.transfer.clone().download().await?;
            while let Some(chunk) = download.next(&mut chunks).await? {
                jpeg.extend_from_slice(&chunk);
                if jpeg.len() > MAX_BYTES {
                    return Err(Error::Protocol("a picture has more than 16 MiB".into()));
                }
            }
            Ok(Screenshot { about, jpeg })
        };
        let mut attempts = Attempts::default();
        loop {
            match attempt().await {
                Err(error) if attempts.allow(&error) => {}
                taken => return taken,
            }
        }
    }
}

impl<About: fmt::Debug> fmt::Debug for Screenshot<About> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Screenshot").field("about", &self.about).finish_non_exhaustive()
    }
}
