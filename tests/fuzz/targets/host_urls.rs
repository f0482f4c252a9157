//! Whatever a host answers to pairing, the credential goes to no other place.

#![no_main]

#[expect(dead_code, reason = "only the reading of URLs is tried")]
#[path = "../../../envd/src/program/connect/url.rs"]
mod url;

#[expect(dead_code, reason = "the text is not looked at")]
struct Error(String);

impl Error {
    fn during<E: std::fmt::Display>(task: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self(format!("{task}: {cause}"))
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    _ = url::HostUrl::parse(text);
    let Ok(host) = url::HostUrl::parse("https://example.com/fleet") else { unreachable!() };
    if let Some(socket) = host.socket(text).ok().and_then(|it| it.parse::<hyper::Uri>().ok()) {
        assert!(socket.host().is_some_and(|it| it.eq_ignore_ascii_case("example.com")));
        assert!(socket.scheme_str() != Some("ws") && socket.port_u16().is_none_or(|it| it == 443));
    }
});
