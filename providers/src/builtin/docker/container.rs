//! A container as a guest.

use std::io;

use async_trait::async_trait;
use bollard::container::LogOutput;
use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::{ContainerStateStatusEnum as Phase, ExecConfig};
use bollard::query_parameters::{
    ContainerArchiveInfoOptions, DownloadFromContainerOptions, UploadToContainerOptions,
};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use tar::{EntryType, Header};

use super::config::{HOME, WORKSPACE};
use super::engine::{Attempt, Engine, innermost, status_of};
use crate::guest::standby::Standby;
use crate::guest::{self, Guest, Pipes, Printed};
use crate::{Error, Result};

/// A link to the latest daemon.
pub(super) const ENTRYPOINT: &str = "/.eip/envd";

#[derive(Clone)]
pub(super) struct Container {
    pub(super) engine: Engine,
    pub(super) id: String,
    pub(super) image: String,
    pub(super) phase: Phase,
    /// Whether programs are started as root, and not as the container's user.
    pub(super) is_root: bool,
    /// The daemon's path, if that is in a mounted volume.
    pub(super) mounted_program: Option<String>,
    /// Whether the daemon there is known to be able to make its own folders.
    pub(super) furnishes_itself: bool,
    pub(super) standby: Option<Standby>,
}

enum Entry<'a> {
    Folder { mode: u32, owner: (u32, u32) },
    Program(&'a [u8]),
    Text(&'a [u8]),
    Link(&'a str),
}

const ROOT: (u32, u32) = (0, 0);

impl Container {
    pub(super) fn new(engine: Engine, id: String, image: String, phase: Phase) -> Self {
        Self {
            engine,
            id,
            image,
            phase,
            is_root: false,
            mounted_program: None,
            furnishes_itself: false,
            standby: None,
        }
    }

    pub(super) fn as_root(&self) -> Self {
        Self { is_root: true, standby: None, ..self.clone() }
    }

    /// Holds what is known of its set-up. It bears the container's id, because `docker commit` copies it
    /// into an image. A container of the first release, or of the published Python provider, has none.
    pub(super) fn marks_folder(&self) -> String {
        format!("{HOME}/init-{:.32}", self.id)
    }

    /// Gives a container that has never run the daemon, whose path this is, and the folders that its user
    /// must be able to write to. The engine takes long over each upload, so there is one at most.
    pub(super) async fn furnish(&self) -> Result<String> {
        let shared = |path| (path, Entry::Folder { mode: 0o1777, owner: ROOT });
        let marks = self.marks_folder();
        let mut entries = vec![shared(&*marks)];
        let has_tmp = self.has_file("/tmp").await?;
        entries.extend((!has_tmp).then(|| shared("/tmp")));
        let (program, lacking) = match &self.mounted_program {
            Some(program) if self.furnishes_itself && has_tmp => return Ok(program.clone()),
            Some(program) => (program.clone(), None),
            None => guest::program_for(self).await?,
        };
        self.put_home(entries, lacking.as_deref().map(|content| (&*program, content))).await?;
        Ok(program)
    }

    /// Gives the daemon to a container that has run, unless it has it.
    pub(super) async fn install(&self) -> Result<String> {
        match &self.mounted_program {
            Some(program) => Ok(program.clone()),
            None => guest::install(self).await,
        }
    }

    pub(super) async fn size_of(&self, path: &str) -> Result<Option<u64>> {
        let options = ContainerArchiveInfoOptions { path: path.into() };
        match self.engine.get_container_archive_info(&self.id, Some(options)).await {
            Ok(info) => Ok(Some(info.size.unsigned_abs())),
            Err(cause) if status_of(&cause) == Some(404) => Ok(None),
            Err(cause) => Err(self.engine.failed(Attempt::Look, "look into the container", cause)),
        }
    }

    /// Gives a user whom the image does not know a name and a home. Many programs ask for those.
    pub(super) async fn enrol(&self, (uid, gid): (u32, u32)) -> Result<()> {
        const HOME: &str = "/home/eip";
        let lines = [
            ("/etc/passwd", uid, format!("eip:x:{uid}:{gid}::{HOME}:/bin/sh\n")),
            ("/etc/group", gid, format!("eip:x:{gid}:\n")),
        ];
        for (path, id, line) in lines {
            let Some(mut table) = self.text(path).await? else { continue };
            if table.lines().any(|row| row.split(':').nth(2) == Some(&id.to_string())) {
                continue;
            }
            table += if table.is_empty() || table.ends_with('\n') { "" } else { "\n" };
            table += &line;
            let home = (path == "/etc/passwd")
                .then_some((HOME, Entry::Folder { mode: 0o755, owner: (uid, gid) }));
            self.put(&Vec::from_iter(
                home.into_iter().chain([(path, Entry::Text(table.as_bytes()))]),
            ))
            .await?;
        }
        Ok(())
    }

    /// A file that is absent is empty. One that is a link, or no text, gives `None`.
    async fn text(&self, path: &str) -> Result<Option<String>> {
        let options = DownloadFromContainerOptions { path: path.into() };
        let pieces: Vec<_> = match self
            .engine
            .download_from_container(&self.id, Some(options))
            .try_collect()
            .await
        {
            Err(cause) if status_of(&cause) == Some(404) => return Ok(Some(String::new())),
            pieces => pieces.map_err(|cause| {
                self.engine.failed(Attempt::Look, "look into the container", cause)
            })?,
        };
        let mut archive = tar::Archive::new(io::Cursor::new(pieces.concat()));
        let entry = archive.entries().ok().and_then(|mut entries| entries.next()?.ok());
        Ok(entry
            .filter(|it| it.header().entry_type().is_file())
            .and_then(|it| io::read_to_string(it).ok()))
    }

    /// Has root remove the unused copies of the daemon, for a daemon whose user may not.
    pub(super) async fn tidy(&self, program: &str) {
        let exec = ExecConfig {
            cmd: Some(vec![program.into(), "tidy".into()]),
            user: Some("0".into()),
            working_dir: Some("/".into()),
            ..Default::default()
        };
        let tidying = async {
            let exec = self.engine.create_exec(&self.id, exec).await?;
            let options = StartExecOptions { detach: true, ..Default::default() };
            self.engine.start_exec(&exec.id, Some(options)).await
        };
        if let Err(cause) = tidying.await {
            tracing::debug!(%cause, "old copies of the daemon stay in the container");
        }
    }

    pub(super) async fn give_workspace_to(&self, owner: (u32, u32)) -> Result<()> {
        self.put(&[(WORKSPACE, Entry::Folder { mode: 0o755, owner })]).await
    }

    async fn not_started(&self, cause: bollard::errors::Error) -> Error {
        let known = match status_of(&cause) {
            // Unlike a stopped one, it still has its daemon and its commands.
            Some(409) if innermost(&cause).contains("is paused") => {
                Some(Error::unavailable("the container is paused"))
            }
            Some(404 | 409) => super::ending::explain(&self.engine, &self.id).await,
            _ => None,
        };
        known.unwrap_or_else(|| {
            self.engine.failed(Attempt::Look, "run a program in the container", cause)
        })
    }

    /// The daemon's folders, `others`, and perhaps the daemon. Unpacking is not atomic, so that one's path
    /// is a link that is made last.
    async fn put_home(
        &self,
        others: Vec<(&str, Entry<'_>)>,
        program: Option<(&str, &[u8])>,
    ) -> Result<()> {
        let folder = |mode| Entry::Folder { mode, owner: ROOT };
        let (bin, run) = (format!("{HOME}/bin"), format!("{HOME}/run"));
        let file;
        let mut entries =
            vec![(HOME, folder(0o755)), (&bin, folder(0o755)), (&run, folder(0o1777))];
        entries.extend(others);
        if let Some((path, content)) = program {
            file = format!("{path}.{}", crate::random_name());
            entries.extend([
                (&*file, Entry::Program(content)),
                (ENTRYPOINT, Entry::Link(&file)),
                (path, Entry::Link(&file)),
            ]);
        }
        self.put(&entries).await
    }

    pub(super) async fn put_file(&self, folder: &str, name: &str, program: &[u8]) -> Result<()> {
        self.put_in(folder, &[(name, Entry::Program(program))]).await
    }

    async fn put(&self, entries: &[(&str, Entry<'_>)]) -> Result<()> {
        self.put_in("/", entries).await
    }

    /// The engine unpacks the entries in order.
    async fn put_in(&self, folder: &str, entries: &[(&str, Entry<'_>)]) -> Result<()> {
        let archive = pack(entries).map_err(Error::failure)?;
        let options = UploadToContainerOptions { path: folder.into(), ..Default::default() };
        (self
            .engine
            .upload_to_container(&self.id, Some(options), bollard::body_full(archive.into()))
            .await)
            .map_err(|cause| self.engine.failed(Attempt::Look, "copy into the container", cause))
    }
}

fn pack(entries: &[(&str, Entry)]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    for (path, entry) in entries {
        let (kind, mode, (uid, gid), content) = match *entry {
            Entry::Folder { mode, owner } => (EntryType::Directory, mode, owner, &[][..]),
            Entry::Program(content) => (EntryType::Regular, 0o755, ROOT, content),
            Entry::Text(content) => (EntryType::Regular, 0o644, ROOT, content),
            Entry::Link(_) => (EntryType::Symlink, 0o777, ROOT, &[][..]),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(uid.into());
        header.set_gid(gid.into());
        header.set_mtime(now);
        header.set_size(content.len() as u64);
        if let Entry::Link(target) = entry {
            header.set_link_name(target)?;
        }
        archive.append_data(&mut header, path.trim_start_matches('/'), content)?;
    }
    archive.into_inner()
}

#[async_trait]
impl Guest for Container {
    fn home(&self) -> String {
        HOME.into()
    }

    async fn has_file(&self, path: &str) -> Result<bool> {
        Ok(self.size_of(path).await?.is_some())
    }

    async fn architecture(&self) -> Result<String> {
        let image = self.engine.inspect_image(&self.image).await;
        Ok(image
            .map_err(|cause| self.engine.failed(Attempt::Look, "inspect the image", cause))?
            .architecture
            .unwrap_or_default())
    }

    async fn put_program(&self, path: &str, content: Bytes) -> Result<()> {
        self.put_home(Vec::new(), Some((path, &content))).await
    }

    async fn start(&self, argv: &[String]) -> Result<Pipes> {
        if let Some(standby) = &self.standby
            && let Some(pipes) = standby.start(argv).await
        {
            return Ok(pipes);
        }
        let exec = ExecConfig {
            cmd: Some(argv.into()),
            user: self.is_root.then(|| "0".into()),
            // A command may have removed the workspace.
            working_dir: Some("/".into()),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let options = StartExecOptions { output_capacity: Some(256 << 10), ..Default::default() };
        let starting = async {
            let exec = self.engine.create_exec(&self.id, exec).await?;
            self.engine.start_exec(&exec.id, Some(options)).await
        };
        let (output, input) = match starting.await {
            Ok(StartExecResults::Attached { output, input }) => (output, input),
            Ok(_) => return Err(Error::failure("the engine did not attach to the program")),
            Err(cause) => return Err(self.not_started(cause).await),
        };
        let output = output.map(|piece| match piece.map_err(io::Error::other)? {
            LogOutput::StdOut { message } => Ok(Printed::Out(message)),
            LogOutput::StdErr { message } => Ok(Printed::Err(message)),
            // What is left over when the stream is cut inside one of the engine's frames.
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        });
        Ok(Pipes::new(output, input))
    }
}
