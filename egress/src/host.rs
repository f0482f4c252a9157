//! Names and addresses.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::LazyLock;

use ipnet::IpNet;

/// What is not on the Internet. The last of the IPv4 ones is the agent of Azure's hosts.
static RESERVED: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 \
     192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 168.63.129.16/32 \
     ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20"
        .split_whitespace()
        .map(|range| range.parse().expect("these are ranges"))
        .collect()
});

const LOCAL_DOMAINS: [&str; 5] =
    [".home.arpa", ".internal", ".local", ".localdomain", ".localhost"];

/// What a guest has asked to reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// In lower case, with no dot at its end.
    Name(String),
    /// An IPv4 address is never in its IPv6 form.
    Address(IpAddr),
}

impl Host {
    pub(crate) fn name(&self) -> Option<&str> {
        match self {
            Self::Name(name) => Some(name),
            Self::Address(_) => None,
        }
    }

    /// A proxy would take such a name for one of its own network.
    pub(crate) fn is_local_name(&self) -> bool {
        self.name().is_some_and(|name| {
            !name.contains('.') || LOCAL_DOMAINS.iter().any(|domain| name.ends_with(domain))
        })
    }

    /// As a URL has it.
    pub(crate) fn with_port(&self, port: u16) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]:{port}"),
            _ => format!("{self}:{port}"),
        }
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<IpAddr>() {
            Ok(address) => Ok(Self::Address(address.to_canonical())),
            Err(_) => name(text).map(Self::Name),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// It refuses what a resolver would read as an address, such as `0x7f.1`.
pub(crate) fn name(text: &str) -> Result<String, String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let last = name.rsplit('.').next().unwrap_or_default();
    let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
    if name.len() > 253 || name.starts_with('-') || is_number || !name.split('.').all(is_label) {
        return Err(format!("{text:.80?} is not the name of a host"));
    }
    Ok(name)
}

/// A guest dials only IPv4, so its `127.0.0.1` stands for both of `localhost`'s addresses.
pub(crate) fn meanings(address: IpAddr) -> Vec<IpAddr> {
    let six = (address == Ipv4Addr::LOCALHOST).then_some(Ipv6Addr::LOCALHOST.into());
    [address].into_iter().chain(six).collect()
}

pub(crate) fn is_public(address: IpAddr) -> bool {
    let address = match address.to_canonical() {
        // NAT64 leads to the IPv4 address at its end.
        IpAddr::V6(six) if six.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            let [.., a, b, c, d] = six.octets();
            Ipv4Addr::new(a, b, c, d).into()
        }
        other => other,
    };
    !RESERVED.iter().any(|range| range.contains(&address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_private_address_is_public() {
        let private = "127.0.0.1 0.0.0.0 10.1.2.3 172.31.0.1 192.168.1.1 169.254.7.7 100.64.0.1 255.255.255.255 \
                       :: ::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: fe80::1 fd00::1 ff02::1";
        for address in private.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        for address in ["11.0.0.1", "172.32.0.1", "::ffff:11.0.0.1", "64:ff9b::b00:1", "2606::1"] {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }

    #[test]
    fn a_number_is_no_name() {
        for text in ["2130706433", "0x7f.1", "127.1", "1.0X7f", "", ".", "a..b", "a b", "-a", "é"]
        {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
        assert_eq!("API.Example.com.".parse(), Ok(Host::Name("api.example.com".into())));
    }
}
