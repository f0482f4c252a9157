//! Messages on a byte stream: a few headers, an empty line, and `Content-Length` bytes.

use std::io::Write as _;

use bytes::{Buf, BytesMut};

use crate::frame::{Frame, InvalidFrame, Message};

const DATA_TYPE: &str = "application/vnd.a13n.eip-data";
const MAX_LINE_BYTES: usize = 4096;
const MAX_HEAD_BYTES: usize = 8192;
const MAX_HEADERS: usize = 32;

/// A fault after which the next message cannot be found. The text never quotes the stream.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FramingError {
    #[error("invalid message header: {0}")]
    Header(&'static str),
    #[error("a message of {len} bytes is over the limit of {limit} (max_request_bytes)")]
    MessageTooLarge { len: usize, limit: usize },
    #[error("a data frame of {len} bytes is over the limit of {limit} (max_transfer_frame_bytes)")]
    FrameTooLarge { len: usize, limit: usize },
    #[error("a message is not UTF-8")]
    NotUtf8,
    #[error("the stream ended inside a message")]
    Truncated,
    #[error(transparent)]
    Frame(#[from] InvalidFrame),
}

/// Appends the start of `message` to `out`, and returns the bytes that must follow it.
pub fn encode<'a>(message: &'a Message, out: &mut Vec<u8>) -> &'a [u8] {
    match message {
        Message::Control(text) => {
            _ = write!(out, "Content-Length: {}\r\n\r\n", text.len());
            text.as_bytes()
        }
        Message::Data(frame) => {
            let len = frame.encoded_len();
            _ = write!(out, "Content-Length: {len}\r\nContent-Type: {DATA_TYPE}\r\n\r\n");
            frame.encode_head(out);
            frame.payload()
        }
    }
}

/// Finds messages in the bytes that have arrived so far.
#[derive(Debug)]
pub struct Decoder {
    max_message_bytes: usize,
    max_frame_bytes: usize,
    is_sessionless: bool,
    awaited: Option<Body>,
}

#[derive(Clone, Copy, Debug)]
struct Body {
    len: usize,
    is_data: bool,
}

impl Decoder {
    pub fn new(max_message_bytes: usize, max_frame_bytes: usize) -> Self {
        Self { max_message_bytes, max_frame_bytes, is_sessionless: false, awaited: None }
    }

    /// Says whether the frames to come are those of [`Frame::decode_sessionless`].
    pub fn expect_sessionless(&mut self, is_sessionless: bool) {
        self.is_sessionless = is_sessionless;
    }

    /// Takes the next whole message off the front of `input`, or makes room there for more bytes.
    pub fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Message>, FramingError> {
        if self.awaited.is_none() {
            self.awaited = self.decode_head(input)?;
        }
        let Some(body) = self.awaited.take_if(|body| body.len <= input.len()) else {
            let missing = self.awaited.map_or(0, |body| body.len - input.len());
            input.reserve(missing + MAX_HEAD_BYTES);
            return Ok(None);
        };
        let bytes = input.split_to(body.len);
        if body.len > 1 << 20 {
            // Or the largest message ever seen would stay allocated.
            *input = BytesMut::from(&input[..]);
        }
        Ok(Some(if body.is_data {
            let decode =
                if self.is_sessionless { Frame::decode_sessionless } else { Frame::decode };
            Message::Data(decode(bytes.freeze())?)
        } else {
            Message::Control(String::from_utf8(bytes.into()).map_err(|_| FramingError::NotUtf8)?)
        }))
    }

    /// Checks that a stream which has ended, with `input` left over, did so between messages.
    pub fn finish(&self, input: &BytesMut) -> Result<(), FramingError> {
        if self.awaited.is_some() || !input.is_empty() {
            return Err(FramingError::Truncated);
        }
        Ok(())
    }

    fn decode_head(&self, input: &mut BytesMut) -> Result<Option<Body>, FramingError> {
        use FramingError::Header;
        let (mut len, mut is_data, mut start) = (None, false, 0);
        let mut names: Vec<&[u8]> = Vec::new();
        loop {
            let end = memchr::memchr(b'\n', &input[start..]).map(|at| start + at);
            let seen = end.unwrap_or(input.len());
            if seen - start > MAX_LINE_BYTES || seen > MAX_HEAD_BYTES || names.len() > MAX_HEADERS {
                return Err(Header("at most 32 lines, of 4 KiB each and 8 KiB together"));
            }
            let Some(end) = end else { return Ok(None) };
            let line =
                input[start..end].strip_suffix(b"\r").ok_or(Header("lines end with CRLF"))?;
            start = end + 1;
            if line.is_empty() {
                break;
            }
            let colon = memchr::memchr(b':', line).ok_or(Header("a line has no colon"))?;
            let (name, value) = (&line[..colon], line[colon + 1..].trim_ascii());
            if names.iter().any(|earlier| earlier.eq_ignore_ascii_case(name)) {
                return Err(Header("a header is repeated"));
            }
            names.push(name);
            match &name.to_ascii_lowercase()[..] {
                b"content-length" => len = Some(parse_length(value)?),
                b"content-type" => is_data = is_data_type(value)?,
                b"authorization"
                | b"content-encoding"
                | b"transfer-encoding"
                | [b'e', b'i', b'p', b'-', ..] => return Err(Header("a header belongs to HTTP")),
                _ => {}
            }
        }
        let len = len.ok_or(Header("Content-Length is missing"))?;
        if is_data && len > self.max_frame_bytes {
            return Err(FramingError::FrameTooLarge { len, limit: self.max_frame_bytes });
        }
        if !is_data && len > self.max_message_bytes {
            return Err(FramingError::MessageTooLarge { len, limit: self.max_message_bytes });
        }
        input.advance(start);
        Ok(Some(Body { len, is_data }))
    }
}

fn parse_length(value: &[u8]) -> Result<usize, FramingError> {
    (matches!(value, b"0" | [b'1'..=b'9', ..]))
        .then(|| str::from_utf8(value).ok()?.parse().ok())
        .flatten()
        .ok_or(FramingError::Header("Content-Length is not a plain decimal number"))
}

fn is_data_type(value: &[u8]) -> Result<bool, FramingError> {
    if value.eq_ignore_ascii_case(DATA_TYPE.as_bytes()) {
        Ok(true)
    } else if is_json_type(value) {
        Ok(false)
    } else {
        Err(FramingError::Header("Content-Type is neither JSON nor a data frame"))
    }
}

/// Whether a `Content-Type` is one that a request or reply may have, here or over HTTP.
pub fn is_json_type(value: &[u8]) -> bool {
    let mut parts = value.splitn(2, |&byte| byte == b';').map(<[u8]>::trim_ascii);
    parts.next().is_some_and(|media| media.eq_ignore_ascii_case(b"application/json"))
        && parts.next().is_none_or(|charset| charset.eq_ignore_ascii_case(b"charset=utf-8"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::frame::{Address, Kind};

    fn decode(bytes: &[u8]) -> Result<Option<Message>, FramingError> {
        Decoder::new(100, 50).decode(&mut bytes.into())
    }

    #[test]
    fn headers_ignore_case_and_strangers() {
        let bytes =
            b"X: y\r\ncontent-TYPE: Application/JSON; charset=UTF-8\r\ncontent-length:2\r\n\r\n{}";
        assert_eq!(decode(bytes), Ok(Some(Message::Control("{}".into()))));
    }

    #[test]
    fn a_bad_head_is_refused_before_its_body() {
        for head in [
            "X: y",
            "Content-Length: 02",
            "Content-Length: +2",
            "Content-Length: 101",
            "Content-Length: 2\r\nContent-Length: 2",
            "Content-Length: 2\r\nEIP-Session: s",
            "Content-Length: 2\r\nContent-Type: text/plain",
            "Content-Length: 51\r\nContent-Type: application/vnd.a13n.eip-data",
        ] {
            assert!(decode(format!("{head}\r\n\r\n").as_bytes()).is_err(), "{head}");
        }
        assert!(decode(&[b'x'; 4097]).is_err());
    }

    proptest! {
        #[test]
        fn messages_survive_any_fragmentation(texts in prop::collection::vec("\\PC{1,20}", 1..6), step in 1..40usize) {
            let address = Address::new("s", "h").unwrap();
            let sent: Vec<_> = (texts.into_iter())
                .flat_map(|text| {
                    let chunk = address.frame(0, Kind::Chunk(text.clone().into()));
                    [Message::Control(text), Message::Data(chunk)]
                })
                .collect();
            let mut stream = Vec::new();
            for message in &sent {
                let rest = encode(message, &mut stream);
                stream.extend(rest);
            }
            let (mut decoder, mut input) = (Decoder::new(200, 200), BytesMut::new());
            let mut received = Vec::new();
            for piece in stream.chunks(step) {
                input.extend_from_slice(piece);
                received.extend(std::iter::from_fn(|| decoder.decode(&mut input).unwrap()));
            }
            prop_assert_eq!((received, decoder.finish(&input)), (sent, Ok(())));
        }
    }
}
