//! Python's installed `openenv-*` packages, found by reading folders. No Python runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::folder::{Folder, is_in};
use crate::document::{Document, read_text};
use crate::guest::on_path;

/// Where the `python3` on `PATH` looks for packages, in its order.
pub(crate) fn python_path() -> Vec<PathBuf> {
    let given = env::var_os("PYTHONPATH").unwrap_or_default();
    let mut folders: Vec<_> = env::split_paths(&given).filter(|it| it.is_absolute()).collect();
    let Some(python) = on_path("python3") else { return folders };
    let prefix_of = |program: &Path| program.ancestors().nth(2).map(Path::to_owned);
    if let Some(venv) = prefix_of(&python).filter(|prefix| prefix.join("pyvenv.cfg").is_file()) {
        let libraries = children(&venv.join("lib"));
        folders.extend(libraries.iter().map(|library| library.join("site-packages")));
    } else if let Ok(real) = python.canonicalize()
        && let (Some(prefix), Some(version)) = (prefix_of(&real), real.file_name())
    {
        let own = env::var_os("HOME").map(|home| Path::new(&home).join(".local"));
        for prefix in own.into_iter().chain([prefix.join("local"), prefix]) {
            let library = prefix.join("lib").join(version);
            folders.extend(["site-packages", "dist-packages"].map(|name| library.join(name)));
        }
    }
    folders
}

/// Each one's name as pip shows it, and its files. As in Python, the first of a name counts.
pub(crate) fn packages(python_path: &[PathBuf]) -> Vec<(String, Folder)> {
    let mut seen = BTreeSet::new();
    let records = python_path.iter().flat_map(|folder| children(folder));
    let found = records.filter_map(|record| package(&record));
    found.filter(|(_, folder)| seen.insert(folder.module.clone())).collect()
}

/// From a folder such as `openenv_echo_env-0.1.0.dist-info`.
fn package(record: &Path) -> Option<(String, Folder)> {
    let stem = record.file_name()?.to_str()?.strip_suffix(".dist-info")?;
    let (module, version) = stem.strip_prefix("openenv_")?.split_once('-')?;
    let installed = record.with_file_name(module);
    let path = if installed.is_dir() { installed } else { checkout_of(record)? };
    // OpenEnv's helpers have such names too, and no service.
    let is_service = is_in(&path) || path.join("server").is_dir();
    let metadata = read_text(&record.join("METADATA")).ok()??;
    let name = metadata.lines().find_map(|line| line.strip_prefix("Name:"))?.trim();
    let folder = Folder { path, module: module.into(), version: Some(version.into()) };
    (is_service && module != "core").then(|| (format!("the Python package {name}"), folder))
}

/// Where `pip install -e` has left the files.
fn checkout_of(record: &Path) -> Option<PathBuf> {
    let origin = Document::read(&record.join("direct_url.json")).ok()?.value;
    let url = origin["url"].as_str().filter(|_| origin["dir_info"]["editable"] == true)?;
    url::Url::parse(url).ok()?.to_file_path().ok()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
