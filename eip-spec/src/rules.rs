//! The rules of the written specification, for a tool that checks them.

const PAGES: [&str; 13] = [
    include_str!("../spec/messages.md"),
    include_str!("../spec/carriers.md"),
    include_str!("../spec/files.md"),
    include_str!("../spec/commands.md"),
    include_str!("../spec/egress.md"),
    include_str!("../spec/desktop.md"),
    include_str!("../spec/extensions/commands.md"),
    include_str!("../spec/extensions/looking.md"),
    include_str!("../spec/extensions/changing.md"),
    include_str!("../spec/extensions/transfers.md"),
    include_str!("../spec/extensions/causes.md"),
    include_str!("../spec/extensions/users.md"),
    include_str!("../spec/extensions/checkpoints.md"),
];

words! {
    /// How far a host can rely on a rule.
    #[derive(PartialOrd, Ord)]
    enum Level {
        /// Published clients rely on it.
        Must,
        /// A good daemon does it.
        Should,
        /// It goes beyond EIP 0.3.
        Extension,
    }
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rule {
    /// Such as `LED-2`.
    pub id: &'static str,
    pub level: Level,
    /// In Markdown.
    pub text: &'static str,
}

impl Rule {
    /// For a check that rests on many rules at once.
    pub const MODEL: Self = Self {
        id: "MODEL",
        level: Level::Must,
        text: "Any sequence of calls has the outcome that the rules give it.",
    };

    /// Such as `LED`.
    pub fn group(&self) -> &'static str {
        self.id.split('-').next().unwrap_or_default()
    }
}

/// Every rule for a daemon, in the order of the specification.
pub fn all() -> impl Iterator<Item = Rule> {
    in_pages(&PAGES)
}

/// Every rule for a client.
pub fn for_clients() -> impl Iterator<Item = Rule> {
    in_pages(&[include_str!("../spec/clients.md")])
}

fn in_pages(pages: &'static [&str]) -> impl Iterator<Item = Rule> {
    pages.iter().flat_map(|page| page.split("\n- **").skip(1)).filter_map(|item| {
        let (id, rest) = item.split_once("** ")?;
        let ends = |&(at, _): &(usize, &str)| !rest[at..].trim_start_matches('\n').starts_with(' ');
        let text = &rest[..rest.match_indices('\n').find(ends).map_or(rest.len(), |(at, _)| at)];
        let marked = [("(should) ", Level::Should), ("(extension) ", Level::Extension)];
        let marked =
            marked.into_iter().find_map(|(mark, level)| Some((text.strip_prefix(mark)?, level)));
        let (text, level) = marked.unwrap_or((text, Level::Must));
        Some(Rule { id, level, text })
    })
}
