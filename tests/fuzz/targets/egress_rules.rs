//! No rule or pin panics, and what passes for a name is safe in a flag and is no address.

#![no_main]

use eip_egress::{Host, Rules};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (rule, pin) = text.split_once(' ').unwrap_or((text, "a=::1"));
    if let Ok(rules) = Rules::new(&[rule.into()], &[]) {
        assert!(!rules.ports().contains(&0));
        for (range, port) in rules.loopback() {
            assert!(range.start().is_loopback() && range.end().is_loopback());
            assert!(rules.ports().contains(&port));
        }
    }
    _ = Rules::new(&[rule.into()], &[pin.into()]);
    if let Ok(host) = text.parse::<Host>() {
        assert_eq!(host.to_string().parse().as_ref(), Ok(&host));
        if let Host::Name(name) = host {
            assert!(name.parse::<std::net::IpAddr>().is_err());
            assert!(name.bytes().all(|it| it.is_ascii_alphanumeric() || b".-_".contains(&it)));
        }
    }
});
