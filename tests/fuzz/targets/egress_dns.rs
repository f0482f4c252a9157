//! No query panics the gateway, and a reply is never taken for a query.

#![no_main]

use eip_egress::Names;

libfuzzer_sys::fuzz_target!(|query: &[u8]| {
    let mut names = Names::new(1);
    if let Some(reply) = Names::answer(query, |name| Some(names.address_of(name))) {
        assert_eq!(reply[..2], query[..2]);
        assert!(Names::answer(&reply, |_| None).is_none());
    }
});
