//! An environment's files, and what its `openenv.yaml` says.

use std::path::{Path, PathBuf};
use std::{fs, io};

use envd_client::{ErrorType, Session};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::io::AsyncReadExt;

use crate::document::read_text;
use crate::{Error, Result};

const MANIFEST: &str = "openenv.yaml";
/// What a checkout holds beside the environment.
pub(super) const LEFT_OUT: [&str; 4] = [".git", ".venv", "venv", "__pycache__"];
/// Where an image has its environment. The first is that of OpenEnv's own Dockerfile.
const IN_AN_IMAGE: [&str; 3] = ["/app/env", ".", "/app"];

/// An OpenEnv environment: an ASGI app, and the files that it is in.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct App {
    /// As uvicorn takes it, such as `server.app:app`.
    pub object: String,
    /// The port that it asks for. It gets that only where the daemon allows no other.
    pub port: u16,
    pub(crate) version: Option<String>,
    pub(crate) description: Option<String>,
    pub(super) files: Files,
}

#[derive(Clone, Debug)]
pub(super) enum Files {
    /// On this machine, with the name of the Python package that they are.
    Here(PathBuf, String),
    /// In this folder of the guest.
    There(String),
}

impl App {
    /// The one that the guest has already, as an image of OpenEnv's does. With `object`, it needs no
    /// `openenv.yaml`.
    pub async fn in_guest(session: &Session, object: Option<&str>) -> Result<Self> {
        for folder in IN_AN_IMAGE {
            let path = format!("{folder}/{MANIFEST}");
            let file = match session.open_file(&path).await {
                Err(error) if is_out_of_reach(&error) => continue,
                opened => opened?,
            };
            let mut text = String::new();
            file.take(4 << 20).read_to_string(&mut text).await.map_err(Error::failure)?;
            let files = Files::There(folder.into());
            let app =
                parse(text.trim_start_matches('\u{feff}')).and_then(|it| Self::of(&it, files));
            let app = app.map_err(|error| error.within(&path))?;
            return Ok(Self { object: object.map_or(app.object.clone(), Into::into), ..app });
        }
        let object = object.ok_or_else(|| {
            Error::lacks(format_args!(
                "there is no {MANIFEST} in /app/env, /app or the working directory; name the app, as in \
                 server.app:app"
            ))
        })?;
        Self::of(&json!({ "app": object }), Files::There(".".into()))
    }

    /// Keys that are not ours to use are left alone, since OpenEnv adds more.
    fn of(manifest: &Value, files: Files) -> Result<Self> {
        let object = match &manifest["app"] {
            Value::Null => "server.app:app",
            Value::String(object) if object.split(':').filter(|it| !it.is_empty()).count() == 2 => {
                object
            }
            _ => {
                return Err(Error::spec(
                    "`app`: must be a module and a name, as in server.app:app",
                ));
            }
        };
        let port = match &manifest["port"] {
            Value::Null => Some(8000),
            port => port.as_u64().and_then(|port| port.try_into().ok()).filter(|&port| port > 0),
        };
        let text = |key: &str| match &manifest[key] {
            Value::Number(number) => Some(number.to_string()),
            other => other.as_str().map(|text| text.trim().into()),
        };
        Ok(Self {
            object: object.into(),
            port: port.ok_or_else(|| Error::spec("`port`: must be a number from 1 to 65535"))?,
            version: text("version"),
            description: text("description"),
            files,
        })
    }
}

pub(super) fn is_out_of_reach(error: &envd_client::Error) -> bool {
    matches!(error.error_type(), Some(ErrorType::NotFoundOrDenied | ErrorType::Denied))
}

/// The error quotes nothing of the file.
fn parse(text: &str) -> Result<Value> {
    match serde_saphyr::from_str(text) {
        Ok(keys @ Value::Object(_)) => Ok(keys),
        Ok(_) => Err(Error::spec("it must hold keys, as in `name: parrot_env`")),
        Err(fault) => {
            let line = fault.location().map_or(1, |place| place.line());
            Err(Error::spec(format_args!("it is not YAML, from line {line} on")))
        }
    }
}

/// A folder of this machine that holds an environment.
#[derive(Clone, Debug)]
pub(crate) struct Folder {
    pub(crate) path: PathBuf,
    /// Its name, unless the manifest has one.
    pub(super) module: String,
    /// That of its package, which counts before the manifest's.
    pub(super) version: Option<String>,
}

pub(crate) fn is_in(folder: &Path) -> bool {
    folder.join(MANIFEST).is_file()
}

impl Folder {
    /// The files that came from `url`, if they have a manifest.
    pub(crate) fn added(files: &Path, url: &str) -> Option<Self> {
        let last = url.trim_end_matches('/').rsplit(['/', ':']).next()?.trim_end_matches(".git");
        is_in(files).then(|| Self { path: files.into(), module: last.into(), version: None })
    }

    pub(crate) fn manifest(&self) -> PathBuf {
        self.path.join(MANIFEST)
    }

    /// A package need not have a manifest.
    pub(crate) fn read(&self) -> Result<Value> {
        let path = self.manifest();
        let parsed = read_text(&path)?.map_or(Ok(json!({})), |text| parse(&text));
        parsed.map_err(|error| error.within(path.display()))
    }

    fn whole_name<'a>(&'a self, manifest: Option<&'a Value>) -> &'a str {
        manifest.and_then(|keys| keys["name"].as_str()).unwrap_or(&self.module)
    }

    /// Without a final `_env`.
    pub(crate) fn name(&self, manifest: Option<&Value>) -> String {
        let name = self.whole_name(manifest);
        name.strip_suffix("_env").or(name.strip_suffix("-env")).unwrap_or(name).into()
    }

    pub(crate) fn app(&self, manifest: &Value) -> Result<App> {
        let is_package = self.version.is_some();
        let package = if is_package { &self.module } else { self.whole_name(Some(manifest)) };
        let package = package.replace(|next: char| !next.is_ascii_alphanumeric(), "_");
        let app = App::of(manifest, Files::Here(self.path.clone(), package))?;
        Ok(App { version: self.version.clone().or(app.version.clone()), ..app })
    }
}

/// Copies an environment's files, and gives a digest of them in place of a commit.
pub(crate) fn copy(from: &Path, to: &Path) -> Result<String> {
    let mut digest = Sha256::new();
    // The store may be inside the folder.
    let store = to.ancestors().nth(2).and_then(|store| store.canonicalize().ok());
    copy_below(from, to, store.as_deref(), &mut digest)?;
    Ok(format!("sha256:{:.12}", format!("{:x}", digest.finalize())))
}

fn copy_below(from: &Path, to: &Path, store: Option<&Path>, digest: &mut Sha256) -> Result<()> {
    let at = |path: &Path, cause: io::Error| Error::failure(cause).within(path.display());
    let list = || fs::read_dir(from)?.collect::<io::Result<Vec<_>>>();
    let mut entries = fs::create_dir(to).and_then(|()| list()).map_err(|it| at(from, it))?;
    entries.retain(|entry| !LEFT_OUT.iter().any(|name| entry.file_name() == *name));
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let (path, copy) = (entry.path(), to.join(entry.file_name()));
        let info = entry.metadata().map_err(|it| at(&path, it))?;
        digest.update(format!("\0{path:?}\0"));
        if info.is_file() {
            let copied = fs::copy(&path, &copy).and_then(|_| fs::File::open(&copy));
            copied.and_then(|mut file| io::copy(&mut file, digest)).map_err(|it| at(&path, it))?;
        } else if !info.is_dir() {
            tracing::warn!("{path:?} is a link or a special file, and was left out");
        } else if Some(&*path) != store {
            copy_below(&path, &copy, store, digest)?;
        }
    }
    Ok(())
}
