//! How a stream is cut changes nothing, and no secret is left in it.

#![no_main]

use eip_egress::{Mask, Shape};

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8], &[u8], &[u8])| {
    let (size, one, other, stream) = input;
    for shape in [Shape::Free, Shape::Sized, Shape::Messages] {
        let masked = |size: usize| {
            let pairs = vec![(one.into(), b"*".into()), (other.into(), b"**".into())];
            let mut mask = Mask::new(pairs, shape);
            let passed: Vec<_> = stream.chunks(size).flat_map(|chunk| mask.push(chunk)).collect();
            [passed, mask.finish()].concat()
        };
        let whole = masked(usize::MAX);
        assert_eq!(masked(usize::from(size) + 1), whole);
        assert!(shape == Shape::Free || whole.len() == stream.len());
        if shape != Shape::Messages && !one.is_empty() && !one.contains(&b'*') {
            assert!(memchr::memmem::find(&whole, one).is_none());
        }
    }
});
