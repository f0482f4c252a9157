//! `envd connect`: pairing with a host, and then dialling it.
//!
//! ```text
//! instances/INSTANCE/device-id
//! instances/INSTANCE/hosts/NAME/{credential, host.json, runtime/}
//! ```
//!
//! These are the reference daemon's files, and format 1. A later format takes other file names.

mod pairing;
mod url;

use std::fs;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use self::pairing::Registration;
use self::url::HostUrl;
use super::args::ConnectArgs;
use crate::base::runtime_dir::{private_file, private_folder};
use crate::server::carrier::read_token;
use crate::{Dial, Engine, Error, config, sys};

const CREDENTIAL: &str = "credential";
const RECORD: &str = "host.json";

/// One host of one instance.
pub(super) struct Connect {
    folder: PathBuf,
    url: HostUrl,
    record: Record,
    /// What the host is to call this Device.
    device_name: String,
}

#[derive(Serialize, Deserialize)]
struct Record {
    url: String,
    /// What it is saved under.
    name: String,
    ca_file: Option<PathBuf>,
    registration: Option<Registration>,
}

/// The folder that has the Device's id. `state` is what the settings give.
pub(super) fn instance_folder(args: &ConnectArgs, state: Option<&Path>) -> Result<PathBuf, Error> {
    let root = match args.state_dir.as_deref().or(state) {
        Some(given) => std::path::absolute(given).map_err(Error::during("--state-dir"))?,
        None => eip_settings::expand_home("~/.a13n-envd").map_err(|_| {
            Error("there is no home folder to keep state in; give --state-dir".into())
        })?,
    };
    Ok(root.join("instances").join(checked("--instance", &args.instance)?))
}

pub(super) fn host_folder(args: &ConnectArgs, instance: &Path) -> Result<PathBuf, Error> {
    Ok(instance.join("hosts").join(host_name(args)?))
}

fn host_name(args: &ConnectArgs) -> Result<String, Error> {
    match (args.target.contains("://"), &args.host) {
        (true, Some(name)) => checked("--host", name).map(Into::into),
        (true, None) => {
            Ok(format!("host-{:.16x}", Sha256::digest(HostUrl::parse(&args.target)?.as_str())))
        }
        (false, None) => checked("a host that is no URL", &args.target).map(Into::into),
        (false, Some(_)) => Err(Error("--host goes with a URL".into())),
    }
}

fn checked<'a>(what: &str, name: &'a str) -> Result<&'a str, Error> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=64).contains(&name.len()) && name.bytes().all(is_plain) && !matches!(name, "." | "..") {
        return Ok(name);
    }
    Err(Error(format!("{what} must be a name of 1 to 64 letters, digits, `.`, `_` and `-`")))
}

impl Connect {
    /// Reads what is saved, and writes nothing.
    pub(super) fn new(
        args: &ConnectArgs,
        instance: &Path,
        name: Option<&str>,
    ) -> Result<Self, Error> {
        let (folder, saved_as) = (host_folder(args, instance)?, host_name(args)?);
        let given =
            args.target.contains("://").then(|| HostUrl::parse(&args.target)).transpose()?;
        let mut record = match (read_record(&folder.join(RECORD))?, &given) {
            (Some(record), _) => record,
            (None, Some(url)) => Record {
                url: url.as_str().into(),
                name: saved_as.clone(),
                ca_file: None,
                registration: None,
            },
            (None, None) => {
                return Err(Error(format!(
                    "no host is saved as {saved_as}; give its https:// URL"
                )));
            }
        };
        let url = HostUrl::parse(&record.url)?;
        // Its credential must go to no other.
        if given.is_some_and(|given| given.as_str() != url.as_str()) {
            return Err(Error(format!("another host is saved as {saved_as}; give another --host")));
        }
        if let Some(path) = &args.ca_file {
            record.ca_file = Some(std::path::absolute(path).map_err(Error::during("--ca-file"))?);
        }
        Ok(Self { folder, url, record, device_name: name.unwrap_or(&args.instance).into() })
    }

    pub(super) fn secret_files(&self) -> Vec<PathBuf> {
        [CREDENTIAL, RECORD].map(|name| self.folder.join(name)).into()
    }

    /// Pairs, unless that has been done. It gives nothing if the engine stops meanwhile.
    pub(super) async fn into_dial(mut self, engine: &Engine) -> Result<Option<Dial>, Error> {
        let path = self.folder.join(CREDENTIAL);
        self.save()?;
        if self.record.registration.is_none() {
            config::read_or_create(&path, || sys::random_name() + &sys::random_name())
                .map_err(Error::during(format_args!("cannot keep a credential in {path:?}")))?;
            let asking = pairing::Asking {
                url: &self.url,
                ca_file: self.record.ca_file.clone(),
                credential: read_token(&path)?,
                device_id: engine.device_id(),
                name: &self.device_name,
            };
            let stopping = &engine.device.sessions.stopping;
            let Some(answer) = stopping.run_until_cancelled(asking.until_approved()).await else {
                return Ok(None);
            };
            self.record.registration = Some(answer?);
            self.save()?;
            pairing::tell(format_args!("Paired. The host is saved as {}.", self.record.name));
        }
        let socket = self.record.registration.as_ref().map_or("", |it| &it.websocket_url);
        let dial = Dial::with_token_file(&self.url.socket(socket)?, path)?;
        Ok(Some(self.record.ca_file.iter().fold(dial, Dial::ca_file)))
    }

    fn save(&self) -> Result<(), Error> {
        let (path, draft) = (self.folder.join(RECORD), sys::hidden_name_in(&self.folder));
        let save = || {
            private_folder().recursive(true).create(&self.folder)?;
            let mut file = private_file().open(&draft)?;
            file.write_all(&serde_json::to_vec_pretty(&self.record)?)?;
            file.sync_all()?;
            fs::rename(&draft, &path)
        };
        // A draft that stays harms nothing.
        let saved = save().inspect_err(|_| _ = fs::remove_file(&draft));
        saved.map_err(Error::during(format_args!("cannot write {path:?}")))
    }
}

fn read_record(path: &Path) -> Result<Option<Record>, Error> {
    let text = match eip_settings::read_text(path, 64 << 10) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text.map_err(Error::during(format_args!("cannot read {path:?}")))?,
    };
    serde_json::from_str(&text)
        .map_err(|_| Error(format!("{path:?} is damaged; remove its folder, and pair again")))
}
