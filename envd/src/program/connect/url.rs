//! A host's URL, and those that it may name. No error repeats one: a mistaken URL may hold a secret.

use std::net::IpAddr;

use hyper::Uri;

use crate::Error;

const PAIRING_FOLDER: &str = "/api/envd/";

/// `https`, or `http` on loopback.
pub(super) struct HostUrl {
    /// With no `/` at its end.
    text: String,
    uri: Uri,
}

impl HostUrl {
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        let text = text.trim_end_matches('/');
        let is_allowed = |uri: &Uri| {
            let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
            let is_loopback =
                host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
            uri.scheme_str() == Some("https") || uri.scheme_str() == Some("http") && is_loopback
        };
        let uri = text.parse().ok().filter(|uri| origin(uri).is_some() && is_allowed(uri));
        let uri = uri.filter(|_| !text.contains(['?', '#'])).ok_or_else(|| {
            let form = "https://HOST[:PORT][/PATH], or http://… on loopback";
            Error(format!("the URL must be {form}, with no user, query or fragment"))
        })?;
        Ok(Self { text: text.into(), uri })
    }

    pub(super) fn as_str(&self) -> &str {
        &self.text
    }

    pub(super) fn pairing(&self) -> Result<Uri, Error> {
        format!("{}{PAIRING_FOLDER}pair", self.text).parse().map_err(Error::during("the URL"))
    }

    /// What the answer to a pairing request means by `reference`, if that has this host, port and TLS.
    pub(super) fn resolve(&self, reference: &str) -> Option<String> {
        let (scheme, authority) = (self.uri.scheme_str()?, self.uri.authority()?);
        let whole = match reference {
            _ if reference.split('/').next()?.contains(':') => reference.into(),
            _ if reference.starts_with("//") => format!("{scheme}:{reference}"),
            _ if reference.starts_with('/') => format!("{scheme}://{authority}{reference}"),
            _ => format!("{}{PAIRING_FOLDER}{reference}", self.text),
        };
        let is_own = origin(&whole.parse().ok()?) == origin(&self.uri);
        (is_own && !whole.contains(char::is_control)).then_some(whole)
    }

    /// The same, for a WebSocket. The credential goes there.
    pub(super) fn socket(&self, reference: &str) -> Result<String, Error> {
        let whole = self.resolve(reference).ok_or_else(|| {
            Error("the host names a WebSocket with another host, port or TLS than its own".into())
        })?;
        Ok(whole.strip_prefix("http").map_or_else(|| whole.clone(), |rest| format!("ws{rest}")))
    }
}

/// Whether it has TLS, its host and its port.
fn origin(uri: &Uri) -> Option<(bool, String, u16)> {
    let is_secure = match uri.scheme_str()? {
        "https" | "wss" => true,
        "http" | "ws" => false,
        _ => return None,
    };
    let authority = uri.authority().filter(|it| !it.as_str().contains('@'))?;
    let usual =
        (authority.as_str() == authority.host()).then_some(if is_secure { 443 } else { 80 });
    Some((is_secure, authority.host().to_lowercase(), authority.port_u16().or(usual)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_goes_only_to_its_own_host_and_never_in_the_clear() {
        for url in
            ["http://example.com", "ws://localhost", "https://u@a", "https://a?b", "https://a:x"]
        {
            assert!(HostUrl::parse(url).is_err(), "{url}");
        }
        let host = HostUrl::parse("https://example.com/fleet/").unwrap();
        for (reference, socket) in [
            ("dial", Some("wss://example.com/fleet/api/envd/dial")),
            ("/ws/1", Some("wss://example.com/ws/1")),
            ("//example.com/a", Some("wss://example.com/a")),
            ("wss://EXAMPLE.com:443/a", Some("wss://EXAMPLE.com:443/a")),
            ("ws://example.com:443/a", None),
            ("wss://example.com:444/a", None),
            ("wss://example.com@example.org/a", None),
            ("//example.org/a", None),
        ] {
            assert_eq!(host.socket(reference).ok().as_deref(), socket, "{reference}");
        }
    }
}
