//! What must not grow with its input: memory, the cost of each result, and the delay to others.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::fixture::{Fixture, output};
use crate::subject::Subject;
use crate::{Job, timed};

pub(crate) const JOBS: &[Job] = &[
    memory("memory to count 30 million matches in 60 MB", |fixture, daemon| {
        let path = matches(fixture, 30_000_000);
        let arguments = json!({ "pattern": "0", "path": path, "outputMode": "count" });
        memory_of_tool(daemon, "grep", &arguments, ":30000000")
    }),
    memory("memory to search one line of 200 MB", |fixture, daemon| {
        let line = || "x".repeat(200_000_000) + "needle\n";
        let path = fixture.made("one-line", |path| fs::write(path, line()).unwrap());
        memory_of_tool(daemon, "grep", &json!({ "pattern": "needle", "path": path }), "one-line")
    }),
    memory("memory for 100 MB from `shell`", |_, daemon| {
        let command = "yes 'a line of a long build' | head -c 100000000; echo the end";
        memory_of_tool(daemon, "shell", &json!({ "command": command }), "the end")
    }),
    memory("memory to copy a folder of 100,000 files", memory_of_copy),
    growth("`eip grep`, 2,000,000 matches ÷ 200,000", |fixture, daemon| {
        ten_times(daemon, &["grep", "0"], 200_000, |count| matches(fixture, count))
    }),
    growth("`eip find`, 100,000 files ÷ 10,000", |fixture, daemon| {
        ten_times(daemon, &["find", "*.txt"], 10_000, |count| fixture.forest(count))
    }),
    growth("`eip ls`, 200,000 entries ÷ 20,000", |fixture, daemon| {
        ten_times(daemon, &["ls"], 20_000, |count| flat_folder(fixture, count))
    }),
    Job::new("slowest `file.stat` beside a flood of escapes", stat_beside_flood).ours(),
];

const fn memory(name: &'static str, run: fn(&Fixture, &Path) -> f64) -> Job {
    Job::new(name, run).unit("MiB").ours()
}

const fn growth(name: &'static str, run: fn(&Fixture, &Path) -> f64) -> Job {
    Job::new(name, run).unit("×").ours()
}

fn matches(fixture: &Fixture, count: usize) -> PathBuf {
    fixture.made(&format!("matches-{count}"), |path| fs::write(path, "0\n".repeat(count)).unwrap())
}

fn flat_folder(fixture: &Fixture, count: usize) -> PathBuf {
    fixture.made(&format!("flat-{count}"), |path| {
        fs::create_dir(path).unwrap();
        (0..count).for_each(|number| fs::write(path.join(number.to_string()), "").unwrap());
    })
}

/// On `local`, so that one process holds the client and the engine.
fn eip(daemon: &Path) -> Command {
    let mut command = Command::new(daemon.with_file_name("eip"));
    command.args(["--on", "local"]);
    command
}

/// In MiB. It is gone once the process has ended.
fn peak(process: &Child) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(kib.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}

/// The peaks of an `eip mcp` before and after one call.
fn peaks_around(daemon: &Path, tool: &str, arguments: &Value, expected: &str) -> [f64; 2] {
    let mut command = eip(daemon);
    command.args(["mcp", "--all-tools"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut server = command.spawn().unwrap();
    let mut requests = server.stdin.take().unwrap();
    let mut replies = BufReader::new(server.stdout.take().unwrap()).lines();
    let mut ask = move |method, params| {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        writeln!(requests, "{request}").unwrap();
        replies.next().unwrap().unwrap()
    };
    let about = json!({ "name": "bench", "version": "1" });
    ask(
        "initialize",
        json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": about }),
    );
    let before = peak(&server).unwrap();
    let reply = ask("tools/call", json!({ "name": tool, "arguments": arguments }));
    assert!(reply.contains(expected), "{reply:.600}");
    let after = peak(&server).unwrap();
    drop(ask);
    server.wait().unwrap();
    [before, after]
}

fn memory_of_tool(daemon: &Path, tool: &str, arguments: &Value, expected: &str) -> f64 {
    let [before, after] = peaks_around(daemon, tool, arguments, expected);
    after - before
}

fn memory_of_copy(fixture: &Fixture, daemon: &Path) -> f64 {
    let [idle, _] = peaks_around(daemon, "bash", &json!({ "command": "echo idle" }), "idle");
    let (source, scratch) = (fixture.forest(100_000), tempfile::tempdir().unwrap());
    let mut command = eip(daemon);
    command.args(["cp", "-r"]).arg(&source).arg(":copy").current_dir(&scratch);
    let (mut copy, mut most) = (command.spawn().unwrap(), idle);
    while let Some(now) = peak(&copy) {
        most = most.max(now);
        std::thread::sleep(Duration::from_millis(2));
    }
    assert!(copy.wait().unwrap().success());
    output(Command::new("diff").arg("-r").arg(source).arg(scratch.path().join("copy")));
    most - idle
}

/// The time for an input of ten times `count`, over that for `count`. Each gives that many lines.
fn ten_times(daemon: &Path, words: &[&str], count: usize, input: impl Fn(usize) -> PathBuf) -> f64 {
    let [small, large] = [count, count * 10].map(|count| {
        let mut command = eip(daemon);
        command.args(words).arg(input(count));
        timed(|| assert_eq!(output(&mut command).lines().count(), count))
    });
    large / small
}

/// One Session's terminal is sent the costliest sequences, without end, while another Session asks.
fn stat_beside_flood(_: &Fixture, daemon: &Path) -> f64 {
    let mut subject = Subject::new(daemon);
    let script = r#"yes "$(printf '\033[65535@\033[65535L\033[65535S\033[2J\033]0;')""#;
    let command = json!({ "kind": "shell", "profile_id": "default", "script": script });
    let terminal = json!({ "columns": 1000, "rows": 250 });
    let start = json!({ "request": { "command": command }, "terminal": terminal, "overflow": "keep_newest" });
    subject.call("x.process.start", start);
    subject.open_session();
    let (began, mut slowest) = (Instant::now(), 0_f64);
    while began.elapsed() < Duration::from_secs(2) {
        slowest =
            slowest.max(timed(|| subject.call("file.stat", json!({ "path": { "path": "/" } }))));
    }
    slowest
}
