//! Preparing and inspecting a case's folder. For a launched daemon that is done directly, so that a case
//! needs only the methods that it tests. For a running one it takes the protocol.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io};

use serde_json::json;

use super::{Host, commit, items, text};
use crate::exchange;
use crate::verdict::{Check, Stop, shortened};

impl Host {
    fn local(&self, name: &str) -> Option<PathBuf> {
        self.daemon.as_ref().map(|daemon| daemon.path("work").join(name))
    }

    /// Runs a script that must succeed, and gives its stdout.
    pub(crate) fn prepare(&mut self, script: &str) -> Check<String> {
        let Some(folder) = self.local("") else { return self.sh(script) };
        exchange::note("here", script);
        let output = Command::new("/bin/sh")
            .args(["-ec", script])
            .current_dir(folder)
            .stdin(Stdio::null())
            .output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        match output.status.code() {
            Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into()),
            Some(127) => {
                Err(Stop::Unable(format!("the guest lacks a program: {}", complaint.trim())))
            }
            _ => Err(self.fault(format_args!("that `{script}` succeeds afterwards"), complaint)),
        }
    }

    /// Makes a new file, with its folders.
    pub(crate) fn put(&mut self, name: &str, text: &str) -> Check {
        self.put_bytes(name, text.as_bytes())
    }

    pub(crate) fn put_bytes(&mut self, name: &str, bytes: &[u8]) -> Check {
        if let Some(path) = self.local(name) {
            exchange::note(
                "here",
                format_args!("{name} holds {}", shortened(bytes.escape_ascii())),
            );
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            // Whoever has the old file open keeps it. There may be none.
            _ = fs::remove_file(&path);
            return Ok(fs::write(path, bytes)?);
        }
        if let Some((folder, _)) = name.rsplit_once('/') {
            self.ok("file.mkdir", self.at(folder, json!({ "parents": true, "exist_ok": true })))?;
        }
        if let Some(text) =
            str::from_utf8(bytes).ok().filter(|it| it.len() < 100_000 && !it.contains('\0'))
        {
            return self.save(name, text);
        }
        let writer = self.writer(name, "upsert")?;
        self.upload(&writer, bytes)?;
        self.ok("file.commit_writer", commit(&writer, bytes)).map(drop)
    }

    pub(crate) fn holds(&mut self, name: &str, text: &str) -> Check {
        let Some(path) = self.local(name) else { return self.reads(name, text) };
        let found = eip_settings::read_bytes(&path, 64 << 20);
        let came = found
            .as_ref()
            .map_or_else(ToString::to_string, |it| format!("{:?}", String::from_utf8_lossy(it)));
        self.that(
            found.is_ok_and(|it| it == text.as_bytes()),
            format_args!("that {name} then holds {text:?}"),
            came,
        )
    }

    /// The whole of the case's folder must be just these entries.
    pub(crate) fn has_entries(&mut self, expected: &str) -> Check {
        let came = self.entries()?.join(" ");
        self.that(
            came == expected,
            format_args!("that the folder then has just {expected:?}"),
            format_args!("{came:?}"),
        )
    }

    /// The path of all that is in the case's folder, in byte order. It follows no link.
    pub(crate) fn entries(&mut self) -> Check<Vec<String>> {
        let mut all = Vec::new();
        let mut unread = vec![String::new()];
        while let Some(folder) = unread.pop().filter(|_| all.len() < 100_000) {
            for (name, is_folder) in self.names_in(&folder)? {
                let path = Path::new(&folder).join(name).display().to_string();
                unread.extend(is_folder.then(|| path.clone()));
                all.push(path);
            }
        }
        all.sort();
        Ok(all)
    }

    /// Each with whether it is a folder.
    fn names_in(&mut self, folder: &str) -> Check<Vec<(String, bool)>> {
        if let Some(path) = self.local(folder) {
            let describe = |entry: io::Result<fs::DirEntry>| {
                let entry = entry?;
                Ok((entry.file_name().to_string_lossy().into(), entry.file_type()?.is_dir()))
            };
            return fs::read_dir(path)?.map(describe).collect();
        }
        let page = self.ok("file.list", self.at(folder, json!({ "include_hidden": true })))?;
        let entries = items(&page["entries"]).iter();
        Ok(entries
            .map(|it| (text(&it["relative_path"]), it["info"]["kind"] == "directory"))
            .collect())
    }

    pub(crate) fn await_file(&mut self, name: &str) -> Check {
        let expected = format!("that the command makes {name}");
        let Some(path) = self.local(name) else {
            let stat = self.at(name, json!({}));
            return self
                .until("file.stat", stat, &expected, |it| it["result"].is_object())
                .map(drop);
        };
        let deadline = Instant::now() + self.patience;
        while !path.exists() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        self.that(path.exists(), expected, format_args!("nothing within {:?}", self.patience))
    }
}
