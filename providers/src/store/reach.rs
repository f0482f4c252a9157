//! What a manifest reaches on this machine, as it is now and not as it is spelled.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::Definition;
use crate::guest::on_path;

/// The settings that open a folder or a file of this machine, and the word for what is done to it.
const PLACES: [(&str, &str); 16] = [
    ("configuration.mounts.*.source", "MOUNTS"),
    ("configuration.dockerfile", "BUILDS"),
    ("configuration.build_context", "BUILDS FROM"),
    ("configuration.unguarded.*", "LETS COMMANDS PLANT PROGRAMS IN"),
    ("configuration.egress.ca_file", "TRUSTS THE ROOTS IN"),
    ("configuration.egress.log", "APPENDS TO"),
    ("configuration.root.path", "OPENS"),
    ("configuration.workspace.path", "OPENS"),
    ("backend.allowed_folders.*.path", "OPENS"),
    ("backend.egress.ca_file", "TRUSTS THE ROOTS IN"),
    ("backend.egress.log", "APPENDS TO"),
    ("backend.mounts.*.native_root", "OPENS"),
    ("backend.sandbox.grants.*.path", "OPENS"),
    ("backend.token_file", "SENDS"),
    ("backend.headers_file", "SENDS"),
    ("backend.client_key_file", "SIGNS WITH"),
];

/// The settings that may be the absolute path of a program. A module's keys are its own, so any may be.
const PROGRAMS: [&str; 7] = [
    "configuration.*",
    "configuration.allowed_executables.*",
    "configuration.shell_profiles.*.executable",
    "backend.allowed_executables.*",
    "backend.default_shell",
    "backend.executable",
    "backend.shell_profiles.*.native_executable",
];
/// The settings that are words of a command line. Any of those may name a script.
const COMMANDS: [&str; 4] = [
    "configuration.argv.*",
    "configuration.shell.*",
    "configuration.shell_profiles.*.fixed_arguments.*",
    "backend.shell_profiles.*.fixed_arguments.*",
];
/// What is here is the machine's own, and changes with each of its upgrades.
const SYSTEM: [&str; 8] = ["/bin", "/etc", "/lib", "/nix/store", "/proc", "/sbin", "/sys", "/usr"];

/// A path that a manifest names.
pub(super) struct Reached {
    pub(super) verb: &'static str,
    /// Absolute, and with its links.
    pub(super) spelled: PathBuf,
    pub(super) real: PathBuf,
}

impl Definition {
    /// The folders and files that it opens, with mounts first and in their order.
    pub(super) fn places(&self) -> Vec<Reached> {
        let mut places = Vec::new();
        for (pattern, verb) in PLACES {
            for text in self.texts_at(pattern) {
                // Without HOME, a `~` is refused before anything is opened.
                let spelled = self.beside(&text).unwrap_or_else(|_| text.into());
                places.push(Reached { verb, real: resolve(&spelled), spelled });
            }
        }
        places
    }

    /// The files that it runs on this machine, or gives to what it runs, apart from the machine's own.
    pub(super) fn programs(&self) -> Vec<Reached> {
        let here = std::env::current_dir().unwrap_or_default();
        let mut commands: Vec<_> = COMMANDS
            .iter()
            .flat_map(|pattern| self.texts_at(pattern))
            .map(|word| (&here, word))
            .collect();
        if let Some((folder, command)) = &self.foreign_module {
            commands.extend(command.iter().map(|word| (folder, word.clone())));
        }
        #[cfg(feature = "runtimes")]
        if self.role() == crate::Role::RunsHere {
            commands.extend(self.runtimes.commands().flatten().map(|word| (&here, word.clone())));
        }
        let expanded = |text: &str| eip_settings::expand_home(text).ok();
        let mut named: Vec<_> = PROGRAMS
            .iter()
            .flat_map(|pattern| self.texts_at(pattern))
            .filter_map(|text| expanded(&text))
            .collect();
        // A kubeconfig can name a program too. The user's own, like those on PATH, are no part of the yes.
        let mut if_shipped: Vec<_> =
            self.texts_at("backend.kubeconfig").iter().filter_map(|text| expanded(text)).collect();
        for (folder, word) in commands {
            for name in names_in(&word) {
                named.extend(expanded(&name).map(|path| folder.join(path)));
                if_shipped.extend(on_path(&name).filter(|_| !name.contains('/')));
            }
        }
        named.extend(
            if_shipped
                .into_iter()
                .filter(|path| self.is_in_project(path) || self.is_in_project(&resolve(path))),
        );
        let mut programs = BTreeMap::new();
        for spelled in named.into_iter().filter(|path| path.is_absolute() && path.is_file()) {
            let real = resolve(&spelled);
            let is_systems = !self.is_in_project(&spelled)
                && !self.is_in_project(&real)
                && SYSTEM.iter().any(|folder| real.starts_with(folder));
            // The digest of the manifest covers a module's folder.
            let is_modules = self
                .foreign_module
                .as_ref()
                .is_some_and(|(folder, _)| real.starts_with(resolve(folder)));
            if !is_systems && !is_modules {
                programs.insert(real.clone(), Reached { verb: "RUNS OR READS", spelled, real });
            }
        }
        programs.into_values().collect()
    }

    pub(super) fn is_in_project(&self, path: &Path) -> bool {
        self.project.as_ref().is_some_and(|project| path.starts_with(project))
    }

    fn texts_at(&self, pattern: &str) -> Vec<String> {
        let mut settings =
            json!({ "configuration": self.spec.configuration(), "backend": self.backend });
        let mut texts = Vec::new();
        eip_settings::visit(&mut settings, pattern, &mut |text| texts.push(text.clone()));
        texts
    }
}

impl Reached {
    /// Of a file's content. One that cannot be read has a word in its place, and so changes when it can.
    pub(super) fn sha256(&self) -> String {
        let hash = || {
            let mut digest = Sha256::new();
            io::copy(&mut fs::File::open(&self.real)?, &mut digest)?;
            io::Result::Ok(format!("{:x}", digest.finalize()))
        };
        hash().unwrap_or_else(|_| "unreadable".into())
    }
}

/// The word itself, and each name in it if it is a line of shell or `--option=NAME`. A file that is only
/// written to is left out, because it would change with each use.
fn names_in(word: &str) -> Vec<String> {
    const SIGNS: [char; 9] = [';', '&', '|', '(', ')', '<', '>', '=', '`'];
    let mut names = vec![word.to_owned()];
    let mut is_written = false;
    for inner in shlex::split(word).unwrap_or_default() {
        for piece in inner.split_inclusive(SIGNS) {
            let name = piece.trim_end_matches(SIGNS);
            if !name.is_empty() && !is_written {
                names.push(name.into());
            }
            is_written = piece.ends_with('>');
        }
    }
    names
}

/// Follows the links in as much of `path` as exists.
fn resolve(path: &Path) -> PathBuf {
    let real = path.ancestors().find_map(|start| {
        let rest = path.strip_prefix(start).ok()?;
        Some(start.canonicalize().ok()?.components().chain(rest.components()).collect())
    });
    real.unwrap_or_else(|| path.into())
}
