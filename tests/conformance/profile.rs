//! The profiles of the specification: which methods and rules belong to each.

use clap::ValueEnum;
use eip_spec::Method;
use eip_spec::rules::{Level, Rule};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Profile {
    Core,
    Files,
    Transfers,
    Commands,
    Find,
    Search,
    Patch,
    Directories,
    Ports,
    Egress,
    Desktop,
    Terminals,
    Shells,
    Watches,
    Archives,
    Tunnels,
    Checkpoints,
    Extensions,
}

impl Profile {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied()
    }

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(crate) fn methods(self) -> impl Iterator<Item = &'static str> {
        Method::ALL
            .iter()
            .map(|method| method.name())
            .filter(move |name| Self::of_method(name) == Some(self))
    }

    pub(crate) fn is_offered_in(self, offered: &[String]) -> bool {
        self.missing_from(offered).len() < self.methods().count()
    }

    pub(crate) fn missing_from(self, offered: &[String]) -> Vec<&'static str> {
        self.methods().filter(|name| !offered.iter().any(|it| it == name)).collect()
    }

    /// `None` for a method that no profile demands.
    pub(crate) fn of_method(method: &str) -> Option<Self> {
        Some(match method.split('.').collect::<Vec<_>>()[..] {
            ["initialize"] | ["device", "describe"] => Self::Core,
            ["session" | "environment" | "operation" | "receipt", _] => Self::Core,
            ["file", "find"] => Self::Find,
            ["file", "search"] => Self::Search,
            ["file", "patch_text"] => Self::Patch,
            ["file", verb] if verb.ends_with("_reader") || verb.ends_with("_writer") => {
                Self::Transfers
            }
            ["file", _] => Self::Files,
            ["shell" | "process" | "output", _] => Self::Commands,
            ["directory", _] => Self::Directories,
            ["port", _] => Self::Ports,
            ["egress", _] => Self::Egress,
            ["computer", verb] if verb != "type_text" => Self::Desktop,
            ["x", "terminal", _] => Self::Terminals,
            ["x", "checkpoint" | "sync" | "parcel", _] => Self::Checkpoints,
            ["x", "shell", _] => Self::Shells,
            ["x", "watch", _] => Self::Watches,
            ["x", "archive", _] => Self::Archives,
            ["x", "port", "connect"] => Self::Tunnels,
            ["x", "describe"] => Self::Extensions,
            _ => return None,
        })
    }

    /// `None` for a client's rule.
    pub(crate) fn of_rule(rule: &Rule) -> Option<Self> {
        Some(match (rule.group(), rule.id) {
            ("TTY", _) => Self::Terminals,
            ("SHL", _) => Self::Shells,
            ("WCH", _) => Self::Watches,
            ("ARC", _) => Self::Archives,
            ("TUN", _) => Self::Tunnels,
            ("CKP", _) => Self::Checkpoints,
            _ if rule.level == Level::Extension => Self::Extensions,
            ("XFER" | "FRM", _) | (_, "HTTP-5" | "HTTP-6") => Self::Transfers,
            ("MSG" | "VAL" | "ERR" | "DEV" | "SES" | "LED" | "CAR" | "STD" | "HTTP" | "WS", _) => {
                Self::Core
            }
            ("FILE" | "READ" | "WRT" | "TREE", _) | (_, "LIST-1" | "LIST-2") => Self::Files,
            (_, "LIST-7") => Self::Directories,
            ("LIST", _) => Self::Find,
            ("RUN" | "END" | "IN" | "OUT", _) => Self::Commands,
            ("SRCH", _) => Self::Search,
            ("PAT", _) => Self::Patch,
            ("DESK", _) => Self::Desktop,
            ("PORT", _) => Self::Ports,
            ("EGR", _) => Self::Egress,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_has_a_profile_and_each_profile_its_row_in_the_specification() {
        let page =
            std::fs::read_to_string(eip_testing::root().join("eip-spec/spec/profiles.md")).unwrap();
        for rule in eip_spec::rules::all() {
            let profile = Profile::of_rule(&rule).unwrap_or_else(|| panic!("{}", rule.id));
            let row =
                page.lines().find(|line| line.starts_with(&format!("| `{}`", profile.name())));
            assert!(
                profile == Profile::Extensions || row.unwrap().contains(rule.group()),
                "{}",
                rule.id
            );
        }
        assert!(Profile::all().all(|profile| profile.methods().count() > 0));
    }
}
