//! One command's server-sent events, checked: no output is lost, repeated or late, and there is one exit.

use base64::prelude::*;
use bytes::BytesMut;
use reqwest::Response;
use serde::Deserialize;

use super::api::unreachable;
use super::broken;
use crate::Result;
use crate::guest::Printed;

const MAX_RECORD_BYTES: usize = 4 << 20;

pub(super) struct Events {
    response: Response,
    pub(super) process_id: String,
    buffer: BytesMut,
    sequence: u64,
    /// Whether it succeeded, once it has ended.
    pub(super) exit: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Event {
    Stdout(Output),
    Stderr(Output),
    ProcessExited {
        process_id: String,
        exit_code: Option<i64>,
        status: Ending,
    },
    Error,
    ResyncRequired,
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Output {
    seq: u64,
    data_base64: String,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Ending {
    Exited,
    Signaled,
    TimedOut,
}

impl Events {
    pub(super) fn new(response: Response, process_id: String) -> Self {
        Self { response, process_id, buffer: BytesMut::new(), sequence: 0, exit: None }
    }

    /// `None` when the command has exited, and the stream has ended in good order.
    pub(super) async fn next(&mut self) -> Result<Option<Printed>> {
        while let Some(record) = self.record().await? {
            let (output, stream): (_, fn(_) -> _) = match serde_json::from_slice(&record)
                .map_err(|_| broken("an event cannot be read"))?
            {
                Event::Other => continue,
                Event::Error | Event::ResyncRequired => {
                    return Err(broken("it gave up a command's events"));
                }
                _ if self.exit.is_some() => return Err(broken("an event came after the exit")),
                Event::ProcessExited { process_id, .. } if process_id != self.process_id => {
                    return Err(broken("the exit is another command's"));
                }
                Event::ProcessExited { exit_code, status, .. } => {
                    self.exit = Some(status == Ending::Exited && exit_code == Some(0));
                    continue;
                }
                Event::Stdout(output) => (output, Printed::Out),
                Event::Stderr(output) => (output, Printed::Err),
            };
            self.sequence += 1;
            if output.seq != self.sequence {
                return Err(broken("output was skipped or repeated"));
            }
            return Ok(Some(stream(
                BASE64_STANDARD
                    .decode(output.data_base64)
                    .map_err(|_| broken("output is not base64"))?
                    .into(),
            )));
        }
        self.exit.map(|_| None).ok_or_else(|| broken("the events ended without an exit"))
    }

    /// The `data:` lines up to an empty one.
    async fn record(&mut self) -> Result<Option<Vec<u8>>> {
        let (mut data, mut searched) = (Vec::new(), 0);
        loop {
            if data.len() + searched > MAX_RECORD_BYTES {
                return Err(broken("an event is over 4 MiB"));
            }
            let Some(end) = self.buffer[searched..].iter().position(|&byte| byte == b'\n') else {
                searched = self.buffer.len();
                match self.response.chunk().await.map_err(unreachable)? {
                    Some(piece) => self.buffer.extend_from_slice(&piece),
                    None if data.is_empty() && self.buffer.is_empty() => return Ok(None),
                    None => return Err(broken("the events ended inside one")),
                }
                continue;
            };
            let line = self.buffer.split_to(std::mem::take(&mut searched) + end + 1);
            match line.strip_prefix(b"data:") {
                Some(more) => data.extend_from_slice(more),
                None if line.trim_ascii().is_empty() && !data.is_empty() => return Ok(Some(data)),
                None => {}
            }
        }
    }
}
