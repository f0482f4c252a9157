//! Where an operator lets guests connect.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Net};

use crate::host::{self, Host};

const LOOPBACK: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8);

/// Addresses of a guest's loopback, and the port at which they lead to the gateway's.
pub type Loopback = (RangeInclusive<Ipv4Addr>, u16);

/// The hosts that are allowed, and the names that are pinned.
#[derive(Debug)]
pub struct Rules {
    /// With none, every public name is allowed.
    allowed: Vec<Rule>,
    pins: Vec<(String, IpAddr)>,
}

#[derive(Debug)]
struct Rule {
    pattern: Pattern,
    port: Option<u16>,
}

#[derive(Debug, PartialEq)]
enum Pattern {
    /// `*`
    Public,
    Name(String),
    /// `*.example.com`, as `.example.com`.
    Below(String),
    Range(IpNet),
}

impl Rules {
    /// Takes hosts as `HOST[:PORT]`, and pins as `HOST=ADDRESS`.
    pub fn new(allowed: &[String], pins: &[String]) -> Result<Self, String> {
        let mut rules = Self { allowed: Vec::new(), pins: Vec::new() };
        for text in allowed {
            rules.allow(text)?;
        }
        for text in pins {
            let (name, address) = pin(text)?;
            if !rules.lists(&name, None) {
                return Err(format!("{name} is pinned, and not allowed; add --allow-host {name}"));
            }
            rules.pins.push((name, address));
        }
        Ok(rules)
    }

    fn allow(&mut self, text: &str) -> Result<(), String> {
        let refuse = |why: &str| format!("{text:.80?} cannot be allowed: {why}");
        let form = || {
            refuse(
                "write HOST or HOST:PORT, where HOST is a name, *.NAME, an address, a range or *",
            )
        };
        let (host, port) = split_port(text).ok_or_else(form)?;
        let range = |address: IpAddr| Pattern::Range(address.to_canonical().into());
        let patterns = if host == "*" {
            vec![Pattern::Public]
        } else if let Some(parent) = host.strip_prefix("*.") {
            vec![Pattern::Below(format!(".{}", host::name(parent).map_err(|_| form())?))]
        } else if let Ok(range) = host.parse::<IpNet>() {
            vec![Pattern::Range(range.trunc())]
        } else {
            match host.parse().map_err(|_| form())? {
                Host::Address(address) => vec![range(address)],
                Host::Name(name) if name == "localhost" => {
                    vec![range(Ipv4Addr::LOCALHOST.into()), range(Ipv6Addr::LOCALHOST.into())]
                }
                Host::Name(name) => vec![Pattern::Name(name)],
            }
        };
        if port.is_none() && patterns.iter().any(|it| it.loopback().is_some()) {
            return Err(refuse("a guest has a loopback of its own, so name a port too"));
        }
        self.allowed.extend(patterns.into_iter().map(|pattern| Rule { pattern, port }));
        Ok(())
    }

    /// What the rules take from a guest's own loopback.
    pub fn loopback(&self) -> Vec<Loopback> {
        let taken = self.allowed.iter().filter_map(|rule| rule.pattern.loopback().zip(rule.port));
        let once_each = BTreeSet::from_iter(taken.map(|(range, port)| (port, range)));
        once_each.into_iter().map(|(port, it)| (it.network()..=it.broadcast(), port)).collect()
    }

    /// Every port that a rule names.
    pub fn ports(&self) -> BTreeSet<u16> {
        self.allowed.iter().filter_map(|rule| rule.port).collect()
    }

    pub(crate) fn has_list(&self) -> bool {
        !self.allowed.is_empty()
    }

    /// The flags that would add `place`. Alone, the first `--allow-host` would shut out all others.
    pub(crate) fn allowing(&self, place: &str) -> String {
        let is_usual = |rule: &Rule| rule.pattern == Pattern::Public && rule.port.is_none();
        let others = if self.allowed.iter().all(is_usual) { "--allow-host '*' " } else { "" };
        format!("{others}--allow-host {place}")
    }

    fn on(&self, port: Option<u16>) -> impl Iterator<Item = &Pattern> {
        let fits = move |rule: &&Rule| rule.port.zip(port).is_none_or(|(own, port)| own == port);
        self.allowed.iter().filter(fits).map(|rule| &rule.pattern)
    }

    pub(crate) fn has_all_public(&self, port: Option<u16>) -> bool {
        !self.has_list() || self.on(port).any(|pattern| *pattern == Pattern::Public)
    }

    /// With no `port`, whether it is allowed on any.
    pub(crate) fn lists(&self, name: &str, port: Option<u16>) -> bool {
        self.has_all_public(port) || self.names(name, port)
    }

    /// Whether a rule other than `*` has it.
    pub(crate) fn names(&self, name: &str, port: Option<u16>) -> bool {
        self.on(port).any(|pattern| pattern.names(name))
    }

    /// Whether a rule names the address, be it public or not.
    pub(crate) fn has_address(&self, address: IpAddr, port: u16) -> bool {
        self.on(Some(port))
            .any(|it| matches!(it, Pattern::Range(range) if range.contains(&address)))
    }

    pub(crate) fn pinned(&self, name: &str) -> Vec<IpAddr> {
        self.pins.iter().filter(|pin| pin.0 == name).map(|pin| pin.1).collect()
    }

    /// A pin may lead inside, so `*` does not widen it beyond the ports that are given for its name.
    pub(crate) fn opens_pin(&self, name: &str, port: u16) -> bool {
        self.names(name, Some(port)) || !self.names(name, None) && self.has_all_public(Some(port))
    }
}

impl Pattern {
    fn names(&self, name: &str) -> bool {
        match self {
            Self::Name(own) => own == name,
            Self::Below(parent) => name.ends_with(parent),
            Self::Public | Self::Range(_) => false,
        }
    }

    /// Where a guest dials the part of it that is on the loopback.
    fn loopback(&self) -> Option<Ipv4Net> {
        match *self {
            Self::Range(IpNet::V4(range)) if range.contains(&LOOPBACK) => Some(LOOPBACK),
            Self::Range(IpNet::V4(range)) if LOOPBACK.contains(&range) => Some(range),
            Self::Range(IpNet::V6(range)) if range.contains(&Ipv6Addr::LOCALHOST) => {
                Some(Ipv4Addr::LOCALHOST.into())
            }
            _ => None,
        }
    }
}

fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => match rest.split_once(']')? {
            (host, "") => (host, None),
            (host, after) => (host, Some(after.strip_prefix(':')?)),
        },
        // With more colons, it is an IPv6 address.
        None => match text.split_once(':') {
            Some((host, port)) if !port.contains(':') => (host, Some(port)),
            _ => (text, None),
        },
    };
    let Some(port) = port else { return Some((host, None)) };
    Some((host, Some(port.parse().ok().filter(|&port| port != 0)?)))
}

fn pin(text: &str) -> Result<(String, IpAddr), String> {
    let read = || {
        let (name, address) = text.split_once('=')?;
        let address: IpAddr = address.trim_matches(['[', ']']).parse().ok()?;
        Some((host::name(name).ok().filter(|name| name != "localhost")?, address.to_canonical()))
    };
    read().ok_or_else(|| {
        format!("{text:.80?} cannot be pinned: write HOST=ADDRESS, as in db.test=127.0.0.1")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(allowed: &str, pins: &str) -> Result<Rules, String> {
        let words = |text: &str| Vec::from_iter(text.split_whitespace().map(String::from));
        Rules::new(&words(allowed), &words(pins))
    }

    #[test]
    fn a_wildcard_covers_what_is_below_its_name_and_no_more() {
        let rules = rules("*.Example.com:443 one.test", "").unwrap();
        assert!(rules.lists("a.b.example.com", Some(443)) && rules.lists("one.test", Some(22)));
        assert!(!rules.lists("a.example.com", Some(80)) && rules.lists("a.example.com", None));
        for name in ["example.com", "badexample.com", "a.example.com.evil", "sub.one.test"] {
            assert!(!rules.lists(name, None), "{name}");
        }
    }

    #[test]
    fn a_star_opens_no_address_and_no_other_port_of_a_pin() {
        let rules = rules("* db.test:5432 10.0.0.0/8:80 localhost:81", "db.test=::1").unwrap();
        assert!(rules.opens_pin("db.test", 5432) && !rules.opens_pin("db.test", 22));
        assert!(rules.has_address([10, 1, 1, 1].into(), 80));
        assert!(!rules.has_address([10, 1, 1, 1].into(), 81));
        assert_eq!(rules.loopback(), [(Ipv4Addr::LOCALHOST..=Ipv4Addr::LOCALHOST, 81)]);
    }

    #[test]
    fn only_the_loopback_part_of_a_range_is_caught_there() {
        let found =
            rules("0.0.0.0/0:1 127.0.1.0/24:2 [::1]:3 11.0.0.0/8:4", "").unwrap().loopback();
        let found = Vec::from_iter(found.iter().map(|(range, port)| format!("{range:?} {port}")));
        assert_eq!(
            found,
            [
                "127.0.0.0..=127.255.255.255 1",
                "127.0.1.0..=127.0.1.255 2",
                "127.0.0.1..=127.0.0.1 3"
            ]
        );
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        for text in [
            "https://a.test",
            "a.test/x",
            "a:0",
            "a:",
            "*a.test",
            "localhost",
            "127.0.0.5",
            "[::1]x",
        ] {
            assert!(rules(text, "").is_err(), "{text}");
        }
        assert!(rules("a.test", "b.test=10.0.0.1").unwrap_err().contains("--allow-host b.test"));
        assert!(rules("", "b.test:80:10.0.0.1").unwrap_err().contains("HOST=ADDRESS"));
    }
}
