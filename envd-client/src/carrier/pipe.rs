//! The stdio framing: over a child process, or over any pair of byte streams.

use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use eip_spec::frame::Message;
use eip_spec::stdio;
use futures_util::{Sink, Stream, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_util::codec::{Decoder, Encoder, FramedRead, FramedWrite};
use tokio_util::io::{InspectReader, InspectWriter};

use super::MAX_MESSAGE_BYTES;
use super::framed::Framed;
use super::pulse::Pulse;
use crate::{Error, Result};

/// How long a daemon gets to end its commands and exit, once its stdin is closed.
const EXIT_PATIENCE: Duration = Duration::from_secs(6);

pub(crate) fn over(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Framed {
    let (input, output) = tokio::io::split(stream);
    start(input, futures_util::stream::empty(), output, async {})
}

pub(crate) fn spawn(command: std::process::Command) -> Result<Framed> {
    let program = command.get_program().to_string_lossy().into_owned();
    let mut child = tokio::process::Command::from(command)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|cause| Error::Connection(format!("cannot start {program}: {cause}")))?;
    let (stdin, stdout) = child.stdin.take().zip(child.stdout.take()).expect("both were piped");
    let child = Arc::new(tokio::sync::Mutex::new(child));
    let watched = child.clone();
    let exit = async move {
        let status = timeout(Duration::from_millis(200), watched.lock().await.wait()).await;
        Err(Error::Connection(match status {
            Ok(Ok(status)) => format!("{program} ended ({status})"),
            _ => format!("{program} closed its standard output"),
        }))
    };
    Ok(start(stdout, futures_util::stream::once(exit), stdin, async move {
        let mut child = child.lock().await;
        if timeout(EXIT_PATIENCE, child.wait()).await.is_err() {
            // It may have just exited.
            _ = child.kill().await;
        }
    }))
}

/// `epitaph` may say why `input` has ended.
fn start(
    input: impl AsyncRead + Send + 'static,
    epitaph: impl Stream<Item = Result<Message>> + Send + 'static,
    output: impl AsyncWrite + Send + 'static,
    wind_up: impl Future<Output = ()> + Send + 'static,
) -> Framed {
    let pulse = Pulse::default();
    let count = |pulse: Pulse| move |bytes: &[u8]| pulse.note_bytes(bytes.len());
    let incoming = read(InspectReader::new(input, count(pulse.clone()))).chain(epitaph);
    Framed::start(incoming, write(InspectWriter::new(output, count(pulse.clone()))), pulse, wind_up)
}

pub(crate) fn write(output: impl AsyncWrite) -> impl Sink<Message, Error = io::Error> {
    FramedWrite::new(output, Writing)
}

/// Takes the limits on a request and on a data frame.
pub(crate) fn read_from_host(
    input: impl AsyncRead,
    limits: [usize; 2],
) -> impl Stream<Item = Result<Message>> {
    let [request, frame] = limits.map(|limit| limit.min(MAX_MESSAGE_BYTES));
    FramedRead::new(input, Reading(stdio::Decoder::new(request, frame)))
        .map_err(|cause| Error::Connection(format!("cannot read from the host: {cause}")))
}

fn read(input: impl AsyncRead) -> impl Stream<Item = Result<Message>> {
    FramedRead::new(input, Reading(stdio::Decoder::new(MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES)))
        .map_err(broken)
}

fn broken(cause: io::Error) -> Error {
    match cause.downcast::<stdio::FramingError>() {
        Ok(cause @ stdio::FramingError::Truncated) => {
            Error::Connection(format!("the connection broke: {cause}"))
        }
        Ok(cause) => Error::protocol(cause),
        Err(cause) => Error::Connection(format!("the connection broke: {cause}")),
    }
}

struct Reading(stdio::Decoder);

impl Decoder for Reading {
    type Item = Message;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Message>> {
        self.0.decode(input).map_err(io::Error::other)
    }

    fn decode_eof(&mut self, input: &mut BytesMut) -> io::Result<Option<Message>> {
        match self.decode(input)? {
            None => self.0.finish(input).map(|()| None).map_err(io::Error::other),
            message => Ok(message),
        }
    }
}

struct Writing;

impl Encoder<Message> for Writing {
    type Error = io::Error;

    fn encode(&mut self, message: Message, output: &mut BytesMut) -> io::Result<()> {
        let mut head = Vec::new();
        let rest = stdio::encode(&message, &mut head);
        output.extend_from_slice(&head);
        output.extend_from_slice(rest);
        Ok(())
    }
}
