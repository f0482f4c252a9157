//! MCP's lines on stdin and stdout. Every request is answered, even one that cannot be read.

use std::io::{self, BufRead, Read};
use std::sync::Arc;

use rmcp::RoleServer;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::output::raw;

const MAX_LINE_BYTES: usize = 16 << 20;

pub(super) struct Stdio {
    lines: mpsc::Receiver<Line>,
    output: Arc<Mutex<tokio::fs::File>>,
}

#[derive(Debug)]
enum Line {
    Message(Box<ClientJsonRpcMessage>),
    /// The reply to a request that could not be read.
    Refusal(Value),
    /// A blank line, or a notification that could not be read.
    Nothing,
}

impl Stdio {
    /// Also gives what fails when stdin has ended.
    pub(super) fn open() -> io::Result<(Self, oneshot::Receiver<()>)> {
        let (reading, ended) = oneshot::channel();
        let (sender, lines) = mpsc::channel(1);
        std::thread::Builder::new().spawn(move || {
            let _reading = reading;
            let mut input = io::stdin().lock();
            while let Ok(Some(line)) = read_line(&mut input)
                && sender.blocking_send(line).is_ok()
            {}
        })?;
        Ok((Self { lines, output: Arc::new(raw(io::stdout())?.into()) }, ended))
    }

    /// In a task of its own, so that a caller who leaves cannot leave half a line.
    fn write(&self, mut line: String) -> tokio::task::JoinHandle<io::Result<()>> {
        let output = self.output.clone();
        line.push('\n');
        tokio::spawn(async move {
            let mut output = output.lock().await;
            output.write_all(line.as_bytes()).await?;
            output.flush().await
        })
    }
}

impl Transport<RoleServer> for Stdio {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let writing = serde_json::to_string(&message).map(|line| self.write(line));
        async { writing?.await? }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        loop {
            match self.lines.recv().await? {
                Line::Message(message) => return Some(*message),
                // If stdout is closed, the next reply finds that out.
                Line::Refusal(reply) => drop(self.write(reply.to_string())),
                Line::Nothing => {}
            }
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        self.output.lock().await.flush().await
    }
}

/// Gives `None` at the end of the input.
fn read_line(input: &mut impl BufRead) -> io::Result<Option<Line>> {
    let mut start = Vec::new();
    if input.take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut start)? == 0 {
        return Ok(None);
    }
    if start.len() <= MAX_LINE_BYTES || start.ends_with(b"\n") {
        return Ok(Some(parse(start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start))));
    }
    let why = "it is larger than 16 MiB. Write a large file in parts, or make it with a command";
    let line = refuse(io::BufReader::new(start.as_slice().chain(RestOfLine(input))), why);
    input.skip_until(b'\n')?;
    Ok(Some(line))
}

fn parse(line: &[u8]) -> Line {
    if line.trim_ascii().is_empty() {
        return Line::Nothing;
    }
    let Ok(mut message) = serde_json::from_slice::<Value>(line) else {
        let why = "it is not valid JSON, nests too deeply, or has text with half of a character, \
                   such as an emoji that was cut. Send it again without that";
        return refuse(line, why);
    };
    // Some clients pass on the text that the model wrote.
    if let Some(arguments) = message.pointer_mut("/params/arguments")
        && let Some(Ok(object)) = arguments.as_str().map(serde_json::from_str)
    {
        *arguments = Value::Object(object);
    }
    if message
        .pointer("/params/arguments")
        .is_some_and(|given| !given.is_object() && !given.is_null())
    {
        return refuse(line, "its arguments are not a JSON object");
    }
    match serde_json::from_value(message) {
        Ok(message) => Line::Message(message),
        Err(_) => refuse(line, "it is no request of the Model Context Protocol"),
    }
}

/// Finds the id wherever in the line it is. The rest is skipped unchecked, and is not kept.
fn refuse(line: impl Read, why: &str) -> Line {
    #[derive(Deserialize)]
    struct Request {
        id: Option<Value>,
    }

    let (id, code) = match serde_json::from_reader(line) {
        Ok(Request { id: None }) => return Line::Nothing,
        Ok(Request { id }) => (id, -32600),
        Err(_) => (None, -32700),
    };
    let error = json!({ "code": code, "message": format!("The call was not run: {why}.") });
    Line::Refusal(json!({ "jsonrpc": "2.0", "id": id, "error": error }))
}

/// Ends before the next newline, which it leaves unread.
struct RestOfLine<'a, R>(&'a mut R);

impl<R: BufRead> Read for RestOfLine<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut rest = self.0.fill_buf()?.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let len = rest.read(buffer)?;
        self.0.consume(len);
        Ok(len)
    }
}
