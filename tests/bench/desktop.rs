//! Screenshots of a terminal full of text, on an Xvfb.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use eip_spec::frame::Kind;
use serde_json::json;

use crate::subject::{Subject, prepare};
use crate::{Job, repeated};

pub(crate) const JOBS: &[Job] = &[
    Job::new("screenshot of 1280x800", |_, daemon| screenshot(daemon, "1280x800x24")),
    Job::new("screenshot of 1920x1200, in 1280x800", |_, daemon| {
        screenshot(daemon, "1920x1200x24")
    }),
];

/// A program that has printed its first line. It is ended on drop.
struct Ready(Child, String);

impl Ready {
    fn start(command: &mut Command) -> Self {
        let spawned = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut ready = Self(spawned.expect("screenshots need Xvfb and xterm"), String::new());
        BufReader::new(ready.0.stdout.as_mut().unwrap()).read_line(&mut ready.1).unwrap();
        assert!(!ready.1.is_empty(), "{command:?} did not start");
        ready
    }
}

impl Drop for Ready {
    fn drop(&mut self) {
        let pid = nix::unistd::Pid::from_raw(self.0.id().cast_signed());
        _ = nix::sys::signal::kill(pid, nix::sys::signal::SIGTERM);
        _ = self.0.wait();
    }
}

/// From the request until the picture has arrived and its reader is closed.
fn screenshot(daemon: &Path, screen: &str) -> f64 {
    let flags = ["-displayfd", "1", "-nolisten", "tcp", "-noreset", "-screen", "0", screen];
    let server = Ready::start(Command::new("Xvfb").args(flags));
    let display = format!(":{}", server.1.trim());
    // The terminal answers the query for its cursor once it has taken the text.
    let text = r#"ls -l /usr/bin | head -100; printf '\033[6n'; read -rsdR; echo >$0; read"#;
    // It ends with the server.
    let xterm = r#"xterm -geometry 200x90+0+0 -e bash -c "$0" /proc/$$/fd/1; exit"#;
    let _terminal =
        Ready::start(Command::new("sh").args(["-c", xterm, text]).env("DISPLAY", &display));
    let variables = [("COMPUTER_USE", "true"), ("DISPLAY", &display)];
    let mut subject = Subject::over_stdio(prepare(daemon, &variables)());
    repeated(15, || {
        let taken = subject.call("computer.observe", json!({}));
        assert_eq!([&taken["observation"]["width"], &taken["observation"]["height"]], [1280, 800]);
        let (reader, mut received) = (&taken["reader"], 0);
        subject.send_frame(reader, 0, Kind::Attach, &[]);
        assert_eq!(subject.frame().0, 2);
        while let (3, _, chunk) = subject.frame() {
            received += chunk.len();
            subject.send_frame(reader, received, Kind::Credit, &[]);
        }
        // An empty screen makes less than 20 KB.
        assert!(taken["size_bytes"] == received && received > 50_000, "{taken}");
        subject.call("computer.close_observation", json!({ "reader": reader }));
    })
}
