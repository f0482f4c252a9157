//! A frame has one spelling.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(frame) = eip_spec::frame::Frame::decode(bytes.to_vec().into()) {
        assert_eq!(frame.encode(), bytes);
    }
});
