//! The lines of a Git configuration file that cannot make Git run a program.
//!
//! This takes only the plain forms that Git itself writes, so that no line can be read in two ways.

const MARK: &[u8] = b"# from a sandbox: ";

/// Each section, with the names in it that are kept.
const KEPT: [(&str, &str); 10] = [
    ("branch", "description merge rebase remote vscode-merge-base"),
    (
        "core",
        "autocrlf bare eol filemode ignorecase logallrefupdates precomposeunicode \
         repositoryformatversion sparsecheckout sparsecheckoutcone symlinks worktree",
    ),
    ("extensions", "objectformat partialclone refstorage relativeworktrees worktreeconfig"),
    ("index", "sparse"),
    ("init", "defaultbranch"),
    ("lfs", "repositoryformatversion"),
    ("pull", "ff rebase"),
    ("remote", "fetch mirror partialclonefilter promisor prune push pushurl tagopt url"),
    ("submodule", "active branch url"),
    ("user", "email name"),
];

/// Turns every other line into a comment.
pub(super) fn without_programs(file: &[u8]) -> Vec<u8> {
    let marked = judged(file).flat_map(|(line, is_kept)| [if is_kept { b"" } else { MARK }, line]);
    marked.flatten().copied().collect()
}

/// The lines that [`without_programs`] would change.
pub(super) fn other_lines(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    judged(file).filter_map(|(line, is_kept)| (!is_kept).then_some(line))
}

fn judged(file: &[u8]) -> impl Iterator<Item = (&[u8], bool)> {
    let mut kept_names = "";
    file.split_inclusive(|&byte| byte == b'\n').map(move |line| {
        let text = str::from_utf8(line).unwrap_or("\0");
        let text = text.trim_matches([' ', '\t', '\r', '\n']);
        let is_plain = !text.contains(|next: char| next == '\\' || next.is_control());
        let is_kept = if text.is_empty() || line.trim_ascii_start().starts_with(b"#") {
            true
        } else if line.trim_ascii_start().starts_with(b"[") {
            kept_names = section(text).filter(|_| is_plain).unwrap_or_default();
            !kept_names.is_empty()
        } else {
            let name = text.split_once('=').map_or(text, |(name, _)| name).trim_ascii_end();
            is_plain && kept_names.split_whitespace().any(|kept| kept.eq_ignore_ascii_case(name))
        };
        (line, is_kept)
    })
}

/// The names that are kept below `[section]` or `[section "subsection"]`.
fn section(header: &str) -> Option<&'static str> {
    let inside = header.strip_prefix('[')?.strip_suffix(']')?;
    let name = match inside.split_once(" \"") {
        Some((name, rest)) => (!rest.strip_suffix('"')?.contains('"')).then_some(name)?,
        None => inside,
    };
    KEPT.iter().find(|(section, _)| section.eq_ignore_ascii_case(name)).map(|&(_, names)| names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_clone_writes_is_kept() {
        let file =
            b"[core]\n\tbare = false\r\n\n[remote \"origin\"]\n\turl = https://a/b?c=d\n# note\n";
        assert_eq!(without_programs(file), file);
    }

    #[test]
    fn no_spelling_of_a_program_is_kept() {
        for file in [
            "[core]\nFSMonitor = evil",
            "[core] fsmonitor = evil ;]",
            "[remote \"a\"] uploadpack = evil ;\"]",
            "[core]\nbare = \\\n[alias]\neol = evil",
            "[user]\n[alias]\nname = evil",
            "\u{feff}[include]\npath = evil",
            "[core]\nbare\rfsmonitor = evil",
        ] {
            let safe = without_programs(file.as_bytes());
            let last = safe.rsplit(|&byte| byte == b'\n').next().unwrap();
            assert!(last.starts_with(MARK), "{file:?}");
            assert_eq!(without_programs(&safe), safe);
        }
    }
}
