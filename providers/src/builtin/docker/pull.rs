//! Pulling an image that the engine lacks.

use std::collections::HashMap;

use bollard::auth::DockerCredentials;
use bollard::models::{CreateImageInfo, ImageInspect};
use bollard::query_parameters::CreateImageOptions;
use futures_util::TryStreamExt;
use tokio::time::{Instant, timeout_at};

use super::config::Config;
use super::engine::{Attempt, Engine, innermost, status_of};
use crate::{Error, Options, Progress, Result, remote};

/// Gives the image, after a pull if need be.
pub(super) async fn image(
    engine: &Engine,
    config: &Config,
    options: &Options,
) -> Result<ImageInspect> {
    let name = config.image();
    let inspect = async || match engine.inspect_image(name).await {
        Err(cause) if status_of(&cause) == Some(404) => Ok(None),
        found => found
            .map(Some)
            .map_err(|cause| engine.failed(Attempt::Look, "inspect the image", cause)),
    };
    let is_for_platform = |image: &ImageInspect| {
        let wanted = config.platform.as_ref().and_then(|platform| platform.split('/').nth(1));
        wanted.is_none() || wanted == image.architecture.as_deref()
    };
    if let Some(image) = inspect().await?.filter(is_for_platform) {
        return Ok(image);
    }
    let (files, image) = (engine.files.clone(), name.to_owned());
    let login = crate::blocking(move || files.login(&image));
    let login =
        remote::within(engine.timeout(), "the credential helper gave no login", login).await;
    // A public image needs none, so a broken helper matters only if the pull fails.
    if let Err(error) = pull(engine, config, login.clone().ok().flatten(), options).await {
        let error = match login {
            Err(cause) => error.within(cause),
            Ok(_) => error,
        };
        return Err(error.within(format_args!("cannot pull {name}")));
    }
    inspect().await?.ok_or_else(|| Error::unavailable(format_args!("{name} went as it was pulled")))
}

async fn pull(
    engine: &Engine,
    config: &Config,
    login: Option<DockerCredentials>,
    options: &Options,
) -> Result<()> {
    // Without a tag, the engine would pull them all.
    let has_tag = config.image().rsplit('/').next().is_some_and(|last| last.contains(':'));
    let request = CreateImageOptions {
        from_image: Some(config.image().into()),
        tag: (!has_tag).then(|| "latest".into()),
        platform: config.platform.clone().unwrap_or_default(),
        ..Default::default()
    };
    let mut events = engine.create_image(Some(request), None, login);
    let mut layers = Layers::default();
    let mut moved = Instant::now();
    options.report(layers.progress());
    loop {
        let event = match timeout_at(moved + engine.timeout(), events.try_next()).await {
            Ok(Ok(Some(event))) => event,
            Ok(Ok(None)) => return Ok(()),
            Ok(Err(cause)) => return Err(refusal(status_of(&cause), innermost(&cause))),
            Err(_) if layers.wait_for_the_registry() => {
                return Err(Error::timeout(format_args!(
                    "the registry has sent nothing for {:?} (request_timeout_seconds)",
                    engine.timeout()
                )));
            }
            Err(_) => {
                moved = Instant::now();
                continue;
            }
        };
        if layers.note(event) {
            moved = Instant::now();
            options.report(layers.progress());
        }
    }
}

/// The engine mostly says it in words alone.
fn refusal(status: Option<u16>, why: String) -> Error {
    let says = |words: &[&str]| words.iter().any(|word| why.to_lowercase().contains(word));
    if status == Some(404) || says(&["manifest unknown", "no matching manifest"]) {
        Error::lacks(why)
    } else if says(&["unauthorized", "denied", "no basic auth"]) {
        Error::denied(format_args!("{why}; run `docker login` for that registry"))
    } else {
        Error::unavailable(why)
    }
}

/// By id.
#[derive(Default)]
struct Layers(HashMap<String, Layer>);

#[derive(Clone, Default, PartialEq)]
struct Layer {
    status: String,
    done: u64,
    total: u64,
}

impl Layers {
    /// Tells whether it is news. Some engines repeat themselves for as long as nothing happens.
    fn note(&mut self, event: CreateImageInfo) -> bool {
        let (Some(id), Some(status), Some(detail)) =
            (event.id, event.status, event.progress_detail)
        else {
            return false;
        };
        let layer = self.0.entry(id).or_default();
        let before = layer.clone();
        let bytes = |count: Option<i64>| count.unwrap_or(0).unsigned_abs();
        match &*status {
            "Downloading" => {
                (layer.done, layer.total) =
                    (bytes(detail.current), bytes(detail.total.max(detail.current)))
            }
            "Download complete" => layer.done = layer.total,
            _ => {}
        }
        layer.status = status;
        *layer != before
    }

    /// Unpacking, and a queue behind other pulls, are silent too.
    fn wait_for_the_registry(&self) -> bool {
        let is_coming =
            |layer: &Layer| matches!(&*layer.status, "Pulling fs layer" | "Downloading");
        self.0.is_empty() || self.0.values().any(is_coming)
    }

    fn progress(&self) -> Progress {
        let sum =
            |figure: fn(&Layer) -> u64| self.0.values().map(figure).fold(0, u64::saturating_add);
        Progress::Pulling { done: sum(|layer| layer.done), total: sum(|layer| layer.total) }
    }
}
