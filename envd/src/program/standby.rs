//! `envd stand-by`: starts programs for a host, one at a time, for far less than an exec of the engine.
//!
//! Both ways go frames, each after its length as a big-endian `u32`. For each program the host sends its
//! argv as JSON, then its input, and then an empty frame. A frame that goes back starts with its kind.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::{ChildStdin, Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::sys;

const STARTED: u8 = b's';
const PRINTED: u8 = b'o';
/// With all that the program has written to stderr.
const ENDED: u8 = b'e';

/// Longer than a host keeps an unused stream. One whose network has changed cannot close it.
const SILENCE: Duration = Duration::from_secs(90);

/// Returns when stdin ends, or has long named no program.
pub(super) fn serve() -> io::Result<()> {
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut frame = Vec::new();
    while !sys::stays_silent(&input, SILENCE)? && receive(&input, &mut frame).is_ok() {
        run(&serde_json::from_slice::<Vec<String>>(&frame)?, &input, &output)?;
    }
    Ok(())
}

fn run(argv: &[String], input: &File, output: &File) -> io::Result<()> {
    let (program, arguments) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let [stdin, stdout, stderr] = [(); 3].map(|()| Stdio::piped());
    let mut child =
        Command::new(program).args(arguments).stdin(stdin).stdout(stdout).stderr(stderr).spawn()?;
    let (stdin, mut stdout) =
        (child.stdin.take().zip(child.stdout.take())).expect("both are pipes");
    thread::scope(|scope| {
        let feeding = thread::Builder::new().spawn_scoped(scope, || feed(input, stdin))?;
        send(output, STARTED, &[])?;
        let mut buffer = vec![0; 256 << 10];
        while let len @ 1.. = stdout.read(&mut buffer)? {
            send(output, PRINTED, &buffer[..len])?;
        }
        send(output, ENDED, &child.wait_with_output()?.stderr)?;
        feeding.join().expect("it does not panic")
    })
}

fn feed(input: &File, mut stdin: ChildStdin) -> io::Result<()> {
    let mut frame = Vec::new();
    loop {
        receive(input, &mut frame)?;
        if frame.is_empty() {
            return Ok(());
        }
        // What a program no longer reads must still be taken, or the next one would get it.
        _ = stdin.write_all(&frame);
    }
}

fn receive(mut input: &File, frame: &mut Vec<u8>) -> io::Result<()> {
    let mut len = [0; 4];
    input.read_exact(&mut len)?;
    let len = u32::from_be_bytes(len).into();
    frame.clear();
    let is_whole = input.take(len).read_to_end(frame)? as u64 == len;
    is_whole.then_some(()).ok_or(io::ErrorKind::UnexpectedEof.into())
}

fn send(mut output: &File, kind: u8, bytes: &[u8]) -> io::Result<()> {
    let len = u32::try_from(1 + bytes.len()).map_err(io::Error::other)?;
    output.write_all(&[&len.to_be_bytes()[..], &[kind], bytes].concat())
}
