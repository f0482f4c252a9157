//! What came from elsewhere is used only after a yes, which holds until it changes.

use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::states::write_atomically;
use super::{Definition, Document, Store};
use crate::{Category, Error, Result};

const MAX_MODULE_DEPTH: usize = 32;

#[derive(Serialize, Deserialize)]
struct Record {
    trust_version: u32,
    digest: String,
}

impl Store {
    /// Whether it is the user's own, or was trusted as it is now.
    pub fn is_trusted(&self, definition: &Definition) -> Result<bool> {
        if !definition.is_foreign && definition.foreign_module.is_none() {
            return Ok(true);
        }
        let record = Document::read(&self.trust_path(definition))
            .and_then(|document| document.parse::<Record>("trust_version"));
        let digest = definition.digest()?;
        Ok(record.is_ok_and(|record| record.digest == digest))
    }

    /// Records that it may be used as it is now. Show [`Definition::effects`] first.
    pub fn trust(&self, definition: &Definition) -> Result<()> {
        let record = Record { trust_version: 1, digest: definition.digest()? };
        write_atomically(&self.trust_path(definition), &format!("{}\n", json!(record)))
            .map_err(|cause| Error::failure(format_args!("cannot record the trust: {cause}")))
    }

    pub(super) fn require_trust(&self, definition: &Definition) -> Result<()> {
        let why = format_args!(
            "{} came from elsewhere, and has not been trusted as it is now",
            definition.path.display()
        );
        self.is_trusted(definition)?
            .then_some(())
            .ok_or_else(|| Error::new(Category::Denied, "provider_environment_untrusted", why))
    }

    fn trust_path(&self, definition: &Definition) -> PathBuf {
        self.state.join("trust").join(format!("{}.json", definition.file_stem))
    }
}

impl Definition {
    /// All that using it will do, for a person who is asked to trust it.
    pub fn effects(&self) -> String {
        let (origin, provider) = (self.path.display().to_string(), self.spec.provider_key());
        let mut text =
            format!("{}, from {:?}:\n", self.name, self.source.as_ref().unwrap_or(&origin));
        let configuration = self.spec.configuration();
        let mut say = |line: String| _ = writeln!(text, "  {line}");
        match (&self.foreign_module, provider) {
            (Some((folder, command)), _) => {
                say(format!("RUNS {command:?} on this machine, in {folder:?}"))
            }
            (None, "docker" | "e2b" | "kubernetes") => say(format!("runs code in {provider}")),
            (None, _)
                if provider == "space"
                    || provider.contains("http")
                    || provider.contains("websocket") =>
            {
                say(format!("connects by {provider}, with your token"));
            }
            (None, _) => say(format!("RUNS programs on this machine, by {provider}")),
        }
        for mount in configuration["mounts"].as_array().into_iter().flatten() {
            let access = if mount["read_only"] == false { "writable" } else { "read-only" };
            say(format!("MOUNTS this machine's {}, {access}", mount["source"]));
        }
        self.secrets.values().for_each(|variable| say(format!("READS the secret in ${variable}")));
        for (section, keys) in [
            ("", configuration),
            ("backend.", &self.backend),
            ("variables.", &json!(self.variables)),
        ] {
            for (key, value) in keys.as_object().into_iter().flatten() {
                say(format!("{section}{} = {value}", key.escape_debug()));
            }
        }
        text
    }

    fn digest(&self) -> Result<String> {
        let mut described: Value = json!([
            self.spec,
            self.backend,
            self.secrets,
            self.variables,
            self.docs(),
            self.version
        ]);
        described.sort_all_objects();
        let mut digest = Sha256::new_with_prefix(described.to_string());
        if let Some((folder, _)) = &self.foreign_module {
            hash_tree(&mut digest, folder, 0)
                .map_err(|cause| Error::failure(cause).within(folder.display()))?;
        }
        Ok(format!("{:x}", digest.finalize()))
    }
}

/// Follows links, as the module would.
fn hash_tree(digest: &mut Sha256, path: &Path, depth: usize) -> io::Result<()> {
    let Ok(metadata) = fs::metadata(path) else { return Ok(()) };
    digest.update(format!("\0{path:?}\0"));
    if metadata.is_file() {
        digest.update(metadata.len().to_le_bytes());
        io::copy(&mut io::Read::take(fs::File::open(path)?, metadata.len()), digest)?;
    } else if metadata.is_dir() {
        if depth == MAX_MODULE_DEPTH || depth > 0 && path.is_symlink() {
            return Err(io::Error::other(format!(
                "{path:?} is a linked folder, or is nested too deep"
            )));
        }
        let mut paths =
            fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        paths.iter().try_for_each(|path| hash_tree(digest, path, depth + 1))?;
    }
    Ok(())
}
