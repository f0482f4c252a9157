//! A scratch folder to run the two programs in.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

pub(crate) struct Folder(tempfile::TempDir);

/// What a finished `eip` left: exit code, stdout and stderr.
pub(crate) type Ran = (i32, String, String);

impl Folder {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A bash script, run here with both programs on its `PATH`.
    pub(crate) fn script(&self, source: &str) -> Command {
        let programs = eip_testing::programs();
        let mut command = Command::new("bash");
        command.args(["-o", "pipefail", "-c", source]).current_dir(self.0.path());
        command.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()));
        command
            .env("XDG_STATE_HOME", self.join("my state"))
            .env("XDG_CONFIG_HOME", self.join("my config"))
            .env_remove("EIP_TARGET")
            .env_remove("EIP_TOKEN");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn run(&self, source: &str) -> Ran {
        let output = self.script(source).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }

    /// The stdout of a script that must succeed in silence.
    #[track_caller]
    pub(crate) fn ok(&self, source: &str) -> String {
        let (code, stdout, stderr) = self.run(&format!("set -e; {source}"));
        assert_eq!((code, &*stderr), (0, ""), "{source}");
        stdout
    }

    #[track_caller]
    pub(crate) fn fails(&self, source: &str, code: i32, complaint: &str) {
        let ran = self.run(source);
        assert!(ran.0 == code && ran.2.contains(complaint), "{source}: {ran:?}");
    }

    /// Starts `envd serve`. Also gives `eip --on URL`.
    pub(crate) fn serve(&self, flags: &str) -> (Running, String) {
        let mut envd = self.start(&format!("envd serve --listen 127.0.0.1:0 {flags}"));
        let line = line_from(envd.0.stdout.as_mut(), "eip --on");
        (envd, line.split(' ').take(3).collect::<Vec<_>>().join(" "))
    }

    /// Starts one program in the background.
    pub(crate) fn start(&self, line: &str) -> Running {
        Running(self.script(&format!("exec {line}")).spawn().unwrap())
    }
}

/// Killed on drop.
pub(crate) struct Running(pub(crate) Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Waits for a line that has `mark`, and gives it from there on.
pub(crate) fn line_from(stream: Option<&mut impl Read>, mark: &str) -> String {
    let mut lines = BufReader::new(stream.unwrap()).lines().map(Result::unwrap);
    lines.find_map(|line| Some(line[line.find(mark)?..].to_owned())).unwrap()
}
