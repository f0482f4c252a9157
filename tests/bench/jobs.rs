//! The jobs that measure the daemon alone, and their floors.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use eip_spec::frame::Kind;
use eip_spec::types::ContentDigest;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::fixture::{BIG_BYTES, Fixture, output};
use crate::subject::{Subject, prepare};
use crate::{Job, median, repeated, timed};

pub(crate) const JOBS: &[Job] = &[
    Job::new("launch to a ready Session", launch).at_most_of_reference(0.5),
    Job::new("open a restricted Session", open_restricted),
    Job::new("open a controlled Session", open_controlled).ours(),
    Job::new("`file.stat`", |_, daemon| stat(&mut Subject::new(daemon))).at_most_of_reference(0.4),
    Job::new("`file.stat` over HTTP", |_, daemon| stat(&mut Subject::over_http(daemon)))
        .at_most_of_reference(0.7),
    Job::new("`file.stat` after 10,000 mutations", stat_after_history),
    Job::new("`shell.exec` of `true`", |_, daemon| exec(daemon, 1))
        .floor(|_| repeated(200, || assert!(Command::new("/bin/true").status().unwrap().success())))
        .at_most(1.3, "spawn and wait"),
    Job::new("16 of those at once", |_, daemon| exec(daemon, 16)).at_most_of_reference(0.2),
    Job::new("capture 32 MiB of output", capture)
        .floor(pipe_into_file)
        .at_most(1.1, "a pipe into a file"),
    Job::new("durable 4 KiB `file.write_text`", write)
        .floor(write_durably)
        .at_most(1.2, "write, sync, rename"),
    Job::new("100 lines from line 900,000", read_lines)
        .floor(|fixture| {
            repeated(10, || output(Command::new("wc").arg("-l").arg(fixture.million_lines())))
        })
        .at_most(1.0, "`wc -l`"),
    Job::new("download 96 MiB", download)
        .floor(|fixture| repeated(2, || Sha256::digest(fixture.big().1)))
        .at_most(1.3, "SHA-256 alone"),
    Job::new("upload and commit 96 MiB", upload).floor(write_big).at_most_of_reference(0.25),
    Job::new("`eip cp -r` of 10,000 files, in", |fixture, daemon| {
        copy_folder(fixture, daemon, r#""$0" cp -r "$1" :copy"#)
    })
    .floor(tar_to_tar)
    .ours(),
    Job::new("`eip cp -r` of 10,000 files, out", |fixture, daemon| {
        copy_folder(fixture, daemon, r#""$0" cp -r ":$1" copy"#)
    })
    .floor(tar_to_tar)
    .ours(),
    Job::new("idle memory", |_, daemon| memory(daemon, 0, "Pss:"))
        .unit("MiB")
        .at_most_of_reference(0.5),
    Job::new("memory with 32 live commands", |_, daemon| memory(daemon, 32, "Pss:"))
        .unit("MiB")
        .at_most_of_reference(0.2),
    Job::new("idle memory, less the executable", |_, daemon| memory(daemon, 0, "Pss_Anon:"))
        .unit("MiB"),
    Job::new("memory with 32 live commands, less the executable", |_, daemon| {
        memory(daemon, 32, "Pss_Anon:")
    })
    .unit("MiB"),
    Job::new("size of the executable", |_, daemon| {
        fs::metadata(daemon).unwrap().len() as f64 / 1e6
    })
    .unit("MB"),
    Job::new("`eip run -- true`, start to exit", |_, daemon| {
        repeated(30, || {
            output(Command::new(daemon.with_file_name("eip")).args(["run", "--", "true"]))
        })
    })
    .ours(),
];

pub(crate) fn at(path: &Path) -> Value {
    json!({ "path": path })
}

pub(crate) fn argv(program: &str, arguments: &[&str]) -> Value {
    let command = json!({ "kind": "argv", "executable_spec": { "kind": "path", "path": { "path": program } }, "arguments": arguments });
    json!({ "request": { "command": command } })
}

fn launch(_: &Fixture, daemon: &Path) -> f64 {
    let launches = (0..15).map(|_| prepare(daemon, &[]));
    median(launches.map(|launch| timed(|| Subject::over_stdio(launch()))).collect())
}

fn open_restricted(_: &Fixture, daemon: &Path) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let grants = json!([{ "path": folder.path(), "access": "read_write" }]);
    let keys = json!({ "default_working_directory": folder.path(), "sandbox": { "mode": "restricted", "grants": grants } });
    reopenings(daemon, &keys)
}

/// It is restricted too, and has a secret.
fn open_controlled(_: &Fixture, daemon: &Path) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let grants = json!([{ "path": folder.path(), "access": "read_write" }]);
    let keys = json!({ "default_working_directory": folder.path(), "sandbox": { "mode": "restricted", "grants": grants }, "egress": { "mode": "controlled" } });
    reopenings(daemon, &keys)
}

fn reopenings(daemon: &Path, keys: &serde_json::Value) -> f64 {
    let mut subject = Subject::over_stdio(prepare(daemon, &[("CONFIG_JSON", &keys.to_string())])());
    let openings = (0..15).map(|_| {
        assert_eq!(subject.call("session.close", json!({}))["closed"], true);
        timed(|| subject.open_session())
    });
    median(openings.collect())
}

fn stat(subject: &mut Subject) -> f64 {
    repeated(2000, || {
        assert_eq!(
            subject.call("file.stat", json!({ "path": { "path": "/etc/passwd" } }))["info"]["kind"],
            "file"
        )
    })
}

fn stat_after_history(fixture: &Fixture, daemon: &Path) -> f64 {
    let mut subject = Subject::new(daemon);
    for _ in 0..10_000 {
        subject.call("file.mkdir", json!({ "path": at(&fixture.join("made")), "exist_ok": true }));
    }
    stat(&mut subject)
}

fn exec(daemon: &Path, at_once: usize) -> f64 {
    let mut subject = Subject::new(daemon);
    repeated(100 / at_once + 10, || {
        (0..at_once).for_each(|_| subject.send("shell.exec", argv("/bin/true", &[])));
        (0..at_once).for_each(|_| assert_eq!(subject.result()["status"]["exit_code"], 0));
    })
}

const FLOOD: (&str, [&str; 3]) = ("/usr/bin/head", ["-c", "33554432", "/dev/zero"]);

/// Each output is released, as the floor's file is. In a VM, memory that was never used is far slower.
fn capture(_: &Fixture, daemon: &Path) -> f64 {
    let mut subject = Subject::new(daemon);
    let captures = (0..7).map(|_| {
        let mut stdout = Value::Null;
        let took = timed(|| {
            stdout = subject.call("shell.exec", argv(FLOOD.0, &FLOOD.1))["output"]["stdout"].take()
        });
        assert_eq!(stdout["retained_bytes"], 32 << 20);
        subject.call("output.release", json!({ "reference": stdout["reference"] }));
        took
    });
    median(captures.collect())
}

fn pipe_into_file(fixture: &Fixture) -> f64 {
    repeated(7, || {
        let mut file = tempfile::tempfile_in(fixture.join("")).unwrap();
        let mut child = Command::new(FLOOD.0).args(FLOOD.1).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(io::copy(child.stdout.as_mut().unwrap(), &mut file).unwrap(), 32 << 20);
        child.wait().unwrap();
        file
    })
}

fn write(fixture: &Fixture, daemon: &Path) -> f64 {
    let (mut subject, text) = (Subject::new(daemon), "0123456789abcde\n".repeat(256));
    let took = repeated(100, || {
        subject.call(
            "file.write_text",
            json!({ "path": at(&fixture.join("note")), "mode": "upsert", "text": text }),
        )
    });
    assert_eq!(fs::read_to_string(fixture.join("note")).unwrap(), text);
    took
}

fn write_durably(fixture: &Fixture) -> f64 {
    repeated(100, || {
        let mut file = File::create(fixture.join("draft")).unwrap();
        file.write_all(&[b'x'; 4096]).and_then(|()| file.sync_all()).unwrap();
        fs::rename(fixture.join("draft"), fixture.join("note")).unwrap();
        File::open(fixture.join("")).unwrap().sync_all().unwrap();
    })
}

fn read_lines(fixture: &Fixture, daemon: &Path) -> f64 {
    let (mut subject, expected) =
        (Subject::new(daemon), (900_000..900_100).map(Fixture::line).collect::<String>());
    let page = json!({ "path": at(&fixture.million_lines()), "line_offset": 900_000, "line_limit": 100, "max_line_length": 2000 });
    repeated(3, || assert_eq!(subject.call("file.read_text", page.clone())["text"], expected))
}

fn download(fixture: &Fixture, daemon: &Path) -> f64 {
    let (mut subject, (path, bytes)) = (Subject::new(daemon), fixture.big());
    let digest = json!(ContentDigest::sha256(Sha256::digest(bytes)));
    repeated(2, || {
        let reader =
            subject.call("file.open_reader", json!({ "path": at(&path) }))["reader"].take();
        subject.send_frame(&reader, 0, Kind::Attach, &[]);
        assert_eq!(subject.frame().0, 2);
        let mut received = 0;
        while let (3, _, chunk) = subject.frame() {
            assert!(bytes[received..].starts_with(chunk));
            received += chunk.len();
            subject.send_frame(&reader, received, Kind::Credit, &[]);
        }
        assert_eq!(
            (
                received,
                &subject.call("file.close_reader", json!({ "reader": reader }))["completion"]["digest"]
            ),
            (BIG_BYTES, &digest)
        );
    })
}

fn upload(fixture: &Fixture, daemon: &Path) -> f64 {
    let (mut subject, bytes, path) =
        (Subject::new(daemon), fixture.big().1, fixture.join("uploaded"));
    let digest = ContentDigest::sha256(Sha256::digest(bytes));
    let chunk_len =
        usize::try_from(subject.limits["max_transfer_frame_bytes"].as_u64().unwrap() / 2)
            .unwrap()
            .min(512 << 10);
    let took = timed(|| {
        let writer = subject
            .call("file.open_writer", json!({ "path": at(&path), "mode": "create" }))["writer"]
            .take();
        subject.send_frame(&writer, 0, Kind::Attach, &[]);
        let (mut sent, mut credited) = (0, subject.frame().1);
        for chunk in bytes.chunks(chunk_len) {
            while sent - credited >= 8 * chunk_len {
                credited = subject.frame().1;
            }
            subject.send_frame(&writer, sent, Kind::Chunk(Default::default()), chunk);
            sent += chunk.len();
        }
        while credited < sent {
            credited = subject.frame().1;
        }
        subject.send_frame(&writer, sent, Kind::End, &[]);
        assert_eq!(subject.frame().0, 5);
        subject.call(
            "file.commit_writer",
            json!({ "writer": writer, "transferred_bytes": sent, "transfer_digest": digest }),
        )
    });
    assert!(fs::read(&path).unwrap() == bytes);
    fs::remove_file(path).unwrap();
    output(Command::new("sync").arg("-f").arg(fixture.join("")));
    took
}

fn write_big(fixture: &Fixture) -> f64 {
    let (mut file, bytes) = (tempfile::tempfile_in(fixture.join("")).unwrap(), fixture.big().1);
    let took = timed(|| file.write_all(bytes).and_then(|()| file.sync_all()).unwrap());
    drop(file);
    output(Command::new("sync").arg("-f").arg(fixture.join("")));
    took
}

fn tar_to_tar(fixture: &Fixture) -> f64 {
    copy_folder(fixture, "".as_ref(), r#"mkdir copy && tar cf - -C "$1" . | tar xf - -C copy"#)
}

fn copy_folder(fixture: &Fixture, daemon: &Path, script: &str) -> f64 {
    // It stays until the end: ext4 is slow to make files just after others have been removed.
    let (source, scratch) =
        (fixture.forest(10_000), tempfile::tempdir_in(fixture.join("")).unwrap().keep());
    output(Command::new("sync").arg("-f").arg(&scratch));
    let took = timed(|| {
        output(
            Command::new("sh")
                .args(["-c", script])
                .arg(daemon.with_file_name("eip"))
                .arg(&source)
                .current_dir(&scratch),
        )
    });
    output(Command::new("diff").arg("-r").arg(source).arg(scratch.join("copy")));
    took
}

/// After one command, so that the helpers which stay are counted.
fn memory(daemon: &Path, live_commands: usize, row: &str) -> f64 {
    let mut subject = Subject::new(daemon);
    subject.call("shell.exec", argv("/bin/true", &[]));
    for _ in 0..live_commands {
        subject.call("process.start", argv("/bin/sleep", &["600"]));
    }
    subject.daemon.memory(row)
}
