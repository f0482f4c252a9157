//! What a person asks for beside a target's name.

use super::{Image, Local, Target};
use crate::{Access, Egress, Error, Result};

/// The flags of `eip` that shape a target. Each suits only some targets, and the others refuse it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Setup {
    /// For `local`. Its writable paths are also the [unguarded](Image::unguarded) ones of a mount,
    /// and its egress and its wish for a desktop are also those of an image.
    pub local: Local,
    /// As [`Image::mounts`].
    pub mounts: Vec<String>,
    /// As [`Image::uses_entrypoint`].
    pub uses_entrypoint: bool,
}

impl Setup {
    /// A container of the image with this name.
    pub fn image(&self, name: &str) -> Image {
        Image {
            name: name.into(),
            mounts: self.mounts.clone(),
            unguarded: self.local.writable.clone(),
            uses_entrypoint: self.uses_entrypoint,
            egress: Some(self.local.egress.clone()).filter(Egress::is_set),
            has_desktop: self.local.has_desktop,
        }
    }

    /// Refuses what the target that `on` names would ignore.
    pub fn check(&self, on: &str) -> Result<()> {
        let Local { is_sandboxed, readable, writable, hidden, has_no_network, .. } = &self.local;
        let why = if on != "local" && (*is_sandboxed || *has_no_network) {
            "--sandbox and --no-network are for `--on local`; another target has its own boundary"
        } else if !is_sandboxed && self.mounts.is_empty() && !writable.is_empty() {
            "--allow-write needs --sandbox or --mount"
        } else if !(*is_sandboxed || readable.is_empty() && hidden.is_empty()) {
            "--allow-read and --hide need --sandbox"
        } else if !on.starts_with("docker:") && (!self.mounts.is_empty() || self.uses_entrypoint) {
            "--mount and --entrypoint are for `--on docker:IMAGE`; a name has its own in its manifest"
        } else if self.local.egress.is_set()
            && !self.local.has_gateway()
            && !on.starts_with("docker:")
        {
            "--allow-host, --secret, --resolve, --egress-log and --egress-record-only need a gateway, which --sandbox \
             and `--on docker:IMAGE` have, unless --no-network is given; a manifest for Docker or local_envd has [configuration.egress]"
        } else {
            return Ok(());
        };
        Err(Error::spec(why))
    }

    /// As [`Target::new`], in this shape.
    pub fn target(&self, on: &str, access: Access) -> Result<Target> {
        self.check(on)?;
        match on.strip_prefix("docker:") {
            Some(name) => Target::image(self.image(name), access),
            None if on == "local" => Target::local(self.local.clone(), access),
            None => Target::new(on, access),
        }
    }
}
