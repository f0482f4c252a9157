//! Saving through a daemon that lacks `x.file.save`. Its shell, if it has one, tells and does the rest.

use std::time::Duration;

use eip_spec::ErrorType;
use eip_spec::types::{FileInfo, FileMove, FileOpenWriter, FilePath, WriteMode};

use super::save::Source;
use crate::{Cause, Error, Result, Session, tasks};

pub(super) const PATIENCE: Duration = Duration::from_secs(60);

/// Prints whether the file may be written, its line of `ls`, and where it really is.
const EXAMINE: &str = r#"[ -f "$FILE" ] || exit 0
printf '\0'; [ -w "$FILE" ] && printf yes
printf '\0'; ls -ldLn "$FILE"
printf '\0'; [ ! -L "$FILE" ] || readlink -f "$FILE""#;

const CREATE: &str = r#"mode=$(printf %o $((BITS & ~$(umask))))
umask 077; set -C; : > "$FILE" && chmod "$mode" "$FILE""#;

/// What a shell has found of a regular file.
pub(super) struct Examined {
    pub(super) bits: u32,
    is_writable: bool,
    has_other_names: bool,
    /// Where the path leads, if it is a link.
    target: Option<String>,
}

impl Examined {
    fn parse(output: &str) -> Option<Self> {
        let [.., writable, listed, target] = output.split('\0').collect::<Vec<_>>()[..] else {
            return None;
        };
        let mut columns = listed.split_whitespace();
        let is_set = |letter| u32::from(matches!(letter, 'r' | 'w' | 'x' | 's' | 't'));
        let letters = columns.next()?.get(1..10)?.chars();
        Some(Self {
            bits: letters.fold(0, |bits, letter| bits << 1 | is_set(letter)),
            is_writable: writable == "yes",
            has_other_names: columns.next()? != "1",
            target: target.strip_suffix('\n').map(Into::into),
        })
    }
}

impl Session {
    pub(super) fn has_shell(&self) -> bool {
        !self.descriptor().shell_profiles.is_empty()
    }

    /// Gives nothing if no regular file is there, or there is no shell to ask.
    pub(super) async fn examine(&self, path: &FilePath) -> Result<Option<Examined>> {
        if !self.has_shell() {
            return Ok(None);
        }
        let mut examine = self.shell(EXAMINE);
        let output = examine.env("FILE", path.as_str()).timeout(PATIENCE).output().await?;
        Ok(Examined::parse(&String::from_utf8_lossy(&output.stdout)))
    }

    /// Refuses a file that a standard write would do wrong by. Gives the path to write to.
    pub(super) async fn admit_plain_write(&self, path: &FilePath) -> Result<FilePath> {
        let refuse = |kind, why| eip_spec::Error::new(kind, format!("{}: {why}", path.as_str()));
        match self.examine(path).await? {
            Some(Examined { is_writable: false, .. }) => {
                Err(refuse(ErrorType::Denied, "Permission denied").with_cause(Cause::PermissionDenied).into())
            }
            Some(Examined { has_other_names: true, .. }) => Err(refuse(
                ErrorType::Unsupported,
                "has other hard links, which this daemon would part it from; change it with a command",
            ).into()),
            Some(Examined { target: Some(target), .. }) => self.resolve(target),
            _ => Ok(path.clone()),
        }
    }

    /// Uploads with the standard calls. A new file gets no more than the permission `bits`.
    pub(super) async fn send_plainly(
        &self,
        path: FilePath,
        bits: u32,
        source: Source<'_>,
    ) -> Result<FileInfo> {
        let is_new = match self.stat(path.as_str()).await {
            Err(error) if error.is(ErrorType::NotFoundOrDenied) => true,
            found => found.map(|_| false)?,
        };
        if !is_new || bits & 0o044 == 0o044 {
            let executable = (is_new && bits & 0o111 != 0).then_some(true);
            let open =
                FileOpenWriter { executable, ..FileOpenWriter::new(path, WriteMode::Upsert) };
            return self.send(open, source).await;
        }
        // A replacement keeps the bits of an empty private file, so the content is never open to others.
        let number = getrandom::u64().expect("the system supplies random bytes");
        let hidden = self.resolve(format!("{}/../.eip-stage-{number:016x}", path.as_str()))?;
        let lacks = |why: &str| {
            let path = path.as_str();
            Error::Invalid(format!("{path} must be private, but {why}, so it was not copied"))
        };
        if !self.has_shell() {
            return Err(lacks("this daemon sets no modes and runs no commands"));
        }
        let mut removal = Removal(Some((self.clone(), hidden.clone())));
        let mut create = self.shell(CREATE);
        create.env("FILE", hidden.as_str()).env("BITS", bits.to_string());
        let created = create.timeout(PATIENCE).output().await?;
        if !created.status.success() {
            let said = String::from_utf8_lossy(&created.stderr);
            return Err(lacks(&format!("no such file could be made ({:.300})", said.trim())));
        }
        self.send(FileOpenWriter::new(hidden.clone(), WriteMode::Replace), source).await?;
        let moved = self.call(FileMove { replace: true, ..FileMove::new(hidden, path) }).await?;
        removal.0 = None;
        Ok(moved.destination)
    }
}

/// Removes a hidden file, unless it is emptied first.
struct Removal(Option<(Session, FilePath)>);

impl Drop for Removal {
    fn drop(&mut self) {
        if let Some((session, path)) = self.0.take() {
            tasks::in_background(async move { session.remove_file(path.as_str()).await });
        }
    }
}
