//! The Device's id: given, kept in the state directory, or new for this start.

use std::fs;
use std::io::{self, Write as _};
use std::path::Path;

use super::{Keys, invalid};
use crate::Error;
use crate::base::runtime_dir::{private_file, private_folder};
use crate::sys::hidden_name_in;

/// Format 1 is the id as one line of text, which the reference daemon reads and writes too.
/// A later format takes another file name.
const FILE_NAME: &str = "device-id";

pub(super) fn resolve(keys: &Keys) -> Result<String, Error> {
    match (&keys.device_id, &keys.installation_state_directory) {
        (_, Some(folder)) if !folder.is_absolute() => {
            Err(invalid("installation_state_directory", "a path must be absolute"))
        }
        (Some(id), _) => checked(id).map_err(|cause| invalid("device_id", cause)),
        (None, None) => Ok(generate()),
        (None, Some(folder)) => {
            let path = folder.join(FILE_NAME);
            let during = || format!("cannot keep the Device's id in {path:?} (or set `device_id`)");
            let kept = read_or_create(&path, generate).map_err(Error::during(during()))?;
            checked(kept.trim_start_matches('\u{feff}').trim()).map_err(Error::during(during()))
        }
    }
}

pub(crate) fn has_identity(folder: &Path) -> bool {
    folder.join(FILE_NAME).exists()
}

fn generate() -> String {
    format!("device-{}", crate::sys::random_name())
}

fn checked(id: &str) -> Result<String, &'static str> {
    if !(1..=256).contains(&id.len()) || id.trim() != id || id.contains(char::is_control) {
        return Err(
            "an id must be 1 to 256 bytes, with no control character and no space at an end",
        );
    }
    Ok(id.into())
}

/// Reads a private file of one line, making it first if need be. When several processes race to
/// make it, all of them get the winner's whole line.
pub(crate) fn read_or_create(path: &Path, generate: impl FnOnce() -> String) -> io::Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        read => return read,
    }
    let folder = path.parent().unwrap_or(path);
    private_folder().recursive(true).create(folder)?;
    let draft = hidden_name_in(folder);
    let mut file = private_file().open(&draft)?;
    let published = writeln!(file, "{}", generate())
        .and_then(|()| file.sync_all())
        .and_then(|()| crate::sys::rename_new(&draft, path));
    // A draft that stays harms nothing.
    _ = fs::remove_file(draft);
    match published {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => fs::read_to_string(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_made_once_and_read_in_format_1() {
        let folder = tempfile::tempdir().unwrap();
        let state = folder.path().join("state");
        let keys = Keys { installation_state_directory: Some(state.clone()), ..Keys::default() };
        assert_eq!(resolve(&keys).unwrap(), resolve(&keys).unwrap());
        fs::write(state.join("device-id"), "device-kept\n").unwrap();
        assert_eq!(resolve(&keys).unwrap(), "device-kept");
    }
}
