//! How the input is cut into reads makes no difference.

#![no_main]

use bytes::BytesMut;
use eip_spec::frame::Message;
use eip_spec::stdio::Decoder;

fn decode(bytes: &[u8], step: usize) -> (Vec<Message>, bool) {
    let (mut decoder, mut input, mut messages) =
        (Decoder::new(256, 256), BytesMut::new(), Vec::new());
    for piece in bytes.chunks(step) {
        input.extend_from_slice(piece);
        loop {
            match decoder.decode(&mut input) {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(_) => return (messages, false),
            }
        }
    }
    (messages, decoder.finish(&input).is_ok())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for start in [&b""[..], b"Content-Length: 2\r\n"] {
        let bytes = [start, bytes].concat();
        assert_eq!(decode(&bytes, 3), decode(&bytes, usize::MAX));
    }
});
