//! The checks on `computer_use` and `virtual_screen`.

use eip_spec::types::{Boundary, EgressMode, Sandbox};

use super::{Keys, invalid};
use crate::Error;

/// Gives the size of the virtual screen, if there is to be one.
pub(super) fn resolve(
    keys: &Keys,
    boundary: &Boundary,
    has_workers: bool,
) -> Result<Option<[u16; 2]>, Error> {
    if keys.computer_use && !cfg!(feature = "desktop") {
        return Err(invalid("computer_use", "this daemon was built without the feature `desktop`"));
    }
    let is_open =
        matches!(boundary.sandbox, Sandbox::Disabled {}) && boundary.egress == EgressMode::Inherit;
    if keys.computer_use && !is_open {
        let why = "a desktop is a way out of a sandbox and onto the network, so it goes with no limit on either";
        return Err(invalid("computer_use", why));
    }
    let Some(size) = &keys.virtual_screen else { return Ok(None) };
    if !keys.computer_use || has_workers {
        return Err(invalid("virtual_screen", "needs `computer_use`, and excludes `execution`"));
    }
    let side = |text: &str| text.parse().ok().filter(|side| (64..=8192).contains(side));
    let size = size.split_once('x').and_then(|(width, height)| Some([side(width)?, side(height)?]));
    let why = "must be a size such as 1280x800, with sides from 64 to 8192";
    size.map(Some).ok_or_else(|| invalid("virtual_screen", why))
}
