//! Data frames, HTTP requests, and transfers over either.

use eip_spec::frame::{Address, Kind, Message};
use eip_spec::types::ContentDigest;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Host, text};
use crate::verdict::{Check, shortened};
use crate::wire::Wire;
use crate::wire::http::{Response, Socket, read_response};

/// Stands for the right credential in a case's headers, so that no report shows it.
pub(crate) const AUTHORIZED: &str = "Authorization: Bearer <token>\r\n";

impl Host {
    pub(crate) fn send_frame(&mut self, handle: &Value, offset: u64, kind: Kind) -> Check {
        let address = Address::new(&self.session, &text(handle))
            .map_err(|_| self.fault("a handle", handle))?;
        self.last_sent = shortened(format_args!("a frame for {handle} at {offset}: {kind:?}"));
        self.wire.send(&Message::Data(address.frame(offset, kind)));
        Ok(())
    }

    pub(crate) fn frame(&mut self) -> Check<(u64, Kind)> {
        self.wait_for("a frame", |host| host.frames.pop_front())
            .map(|frame| (frame.offset, frame.kind))
    }

    /// The offset of a RESET is not judged.
    pub(crate) fn expect_frame(&mut self, offset: u64, kind: Kind) -> Check {
        let came = self.frame()?;
        let holds = came.1 == kind && (came.0 == offset || matches!(kind, Kind::Reset(_)));
        self.that(
            holds,
            format_args!("{kind:?} at {offset}"),
            format_args!("{:?} at {}", came.1, came.0),
        )
    }

    /// Some round trips give a frame that is due the time to come.
    pub(crate) fn expect_no_frame(&mut self) -> Check {
        let sent = self.last_sent.clone();
        (0..5).try_for_each(|_| self.ok("environment.describe", json!({})).map(drop))?;
        self.last_sent = sent;
        self.that(
            self.frames.is_empty(),
            "no frame",
            format_args!(
                "{:?}",
                self.frames.front().map(|frame| (frame.offset, frame.encoded_len()))
            ),
        )
    }

    pub(crate) fn attach(&mut self, handle: &Value) -> Check {
        self.send_frame(handle, 0, Kind::Attach)?;
        self.expect_frame(0, Kind::Attached)
    }

    pub(crate) fn reader(&mut self, name: &str, more: Value) -> Check<Value> {
        Ok(self.ok("file.open_reader", self.at(name, more))?["reader"].clone())
    }

    pub(crate) fn writer(&mut self, name: &str, mode: &str) -> Check<Value> {
        Ok(self.ok("file.open_writer", self.at(name, json!({ "mode": mode })))?["writer"].clone())
    }

    pub(crate) fn download(&mut self, reader: &Value) -> Check<Vec<u8>> {
        if let Wire::Http(_) = self.wire {
            return self.transfer("POST", reader, "read", b"", 200).map(|response| response.body);
        }
        self.attach(reader)?;
        self.rest_of_download(reader, Vec::new())
    }

    pub(crate) fn rest_of_download(&mut self, reader: &Value, mut all: Vec<u8>) -> Check<Vec<u8>> {
        loop {
            match self.frame()? {
                (offset, Kind::Chunk(chunk))
                    if offset == all.len() as u64 && all.len() < 256 << 20 =>
                {
                    all.extend(chunk)
                }
                (offset, Kind::End) if offset == all.len() as u64 => return Ok(all),
                (offset, kind) => {
                    return Err(self.fault(
                        format_args!("CHUNK or END at {}", all.len()),
                        format_args!("at {offset}: {kind:?}"),
                    ));
                }
            }
            self.send_frame(reader, all.len() as u64, Kind::Credit)?;
        }
    }

    pub(crate) fn upload(&mut self, writer: &Value, bytes: &[u8]) -> Check {
        if let Wire::Http(_) = self.wire {
            return self.transfer("POST", writer, "write", bytes, 204).map(drop);
        }
        self.attach(writer)?;
        let mut sent = 0;
        for chunk in bytes.chunks(32 << 10) {
            self.send_frame(writer, sent, Kind::Chunk(chunk.to_vec().into()))?;
            sent += chunk.len() as u64;
            self.expect_frame(sent, Kind::Credit)?;
        }
        self.send_frame(writer, sent, Kind::End)?;
        self.expect_frame(sent, Kind::EndAck)
    }

    pub(crate) fn begin_http(
        &mut self,
        line: &str,
        headers: &str,
        len: u64,
        body: &[u8],
    ) -> Check<Box<dyn Socket>> {
        self.last_sent = shortened(format_args!(
            "{line} | {} | {len} bytes",
            headers.trim().replace("\r\n", " | ")
        ));
        crate::exchange::note("→", format_args!("{} | {}", self.last_sent, body.escape_ascii()));
        let Wire::Http(http) = &self.wire else {
            return Err(crate::verdict::Stop::Skip("it needs HTTP".into()));
        };
        let headers = headers.replace(AUTHORIZED, &http.origin.authorization());
        http.origin
            .begin(line, &headers, len, body, self.patience)
            .map_err(|cause| self.fault("a connection", cause))
    }

    pub(crate) fn response(&self, socket: Box<dyn Socket>, status: u16) -> Check<Response> {
        let response = read_response(socket).map_err(|cause| self.fault("a response", cause))?;
        let Response { status: came, headers, body } = &response;
        crate::exchange::note("←", format_args!("{came} | {headers} | {}", body.escape_ascii()));
        self.that(
            response.status == status,
            format_args!("status {status}"),
            format_args!("status {}", response.status),
        )
        .map(|()| response)
    }

    pub(crate) fn http(
        &mut self,
        line: &str,
        headers: &str,
        body: &[u8],
        status: u16,
    ) -> Check<Response> {
        let socket = self.begin_http(line, headers, body.len() as u64, body)?;
        self.response(socket, status)
    }

    pub(crate) fn transfer_headers(&self, handle: &Value, direction: &str) -> String {
        let (session, handle) = (self.session.escape_default(), text(handle));
        format!(
            "{AUTHORIZED}Content-Type: application/octet-stream\r\nEIP-Session: {session}\r\n\
             EIP-Transfer-Handle: {}\r\nEIP-Transfer-Direction: {direction}\r\n",
            handle.escape_default()
        )
    }

    pub(crate) fn transfer(
        &mut self,
        verb: &str,
        handle: &Value,
        direction: &str,
        body: &[u8],
        status: u16,
    ) -> Check<Response> {
        self.http(
            &format!("{verb} /eip/transfer"),
            &self.transfer_headers(handle, direction),
            body,
            status,
        )
    }

    pub(crate) fn same_bytes(&self, came: &[u8], expected: &[u8]) -> Check {
        let differ = came.iter().zip(expected).take_while(|(one, other)| one == other).count();
        self.that(
            came == expected,
            format_args!("{} known bytes", expected.len()),
            format_args!("{} bytes, which differ from {differ} on", came.len()),
        )
    }
}

pub(crate) fn digest(bytes: &[u8]) -> Value {
    json!(ContentDigest::sha256(Sha256::digest(bytes)))
}

pub(crate) fn commit(writer: &Value, bytes: &[u8]) -> Value {
    json!({ "writer": writer, "transferred_bytes": bytes.len(), "transfer_digest": digest(bytes) })
}

/// Bytes with no short period, so that a lost or repeated piece shows.
pub(crate) fn noise(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at ^ at >> 8 ^ at >> 16).to_le_bytes()[0]).collect()
}
