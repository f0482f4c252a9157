//! What Git needs in a checkout, beside the checkout itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use eip_walk::git_config::assignments;

/// The repository of a worktree or a submodule, which lies outside `top`.
///
/// A `.git` file can name any folder. So one counts only if the repository names `top` in return.
pub(crate) fn repository_elsewhere(top: &Path) -> Option<PathBuf> {
    let follow = |folder: &Path, name: &str, prefix: &str| {
        let text = eip_settings::read_text(&folder.join(name), 8 << 10).ok()?;
        folder.join(text.strip_prefix(prefix)?.trim_end()).canonicalize().ok()
    };
    let own = follow(top, ".git", "gitdir: ").filter(|own| !own.starts_with(top))?;
    if follow(&own, "gitdir", "") == Some(top.join(".git")) {
        let common = follow(&own, "commondir", "")?;
        return (own.parent() == Some(&common.join("worktrees"))).then_some(common);
    }
    let config = fs::read(own.join("config")).ok()?;
    let named =
        assignments(&config).filter(|it| it.section == b"core" && it.name == b"worktree").last()?;
    (own.join(String::from_utf8(named.value).ok()?).canonicalize().ok()? == top).then_some(own)
}

/// A configuration file with the name and address that the user commits under in `folder`, and nothing else.
///
/// Git is asked, because they may depend on the folder, through `includeIf`.
pub(crate) async fn identity(folder: &Path) -> Option<String> {
    let mut git = tokio::process::Command::new("git");
    git.current_dir(folder)
        .args(["config", "--null", "--get-regexp", r"^user\.(name|email)$"])
        .stdin(Stdio::null());
    let listed = String::from_utf8(git.output().await.ok()?.stdout).ok()?;
    let line = |setting: &str| {
        let (name, value) = setting.strip_prefix("user.")?.split_once('\n')?;
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Some(format!("\t{name} = \"{value}\"\n"))
    };
    let lines: String = listed.split('\0').filter_map(line).collect();
    (!lines.is_empty()).then(|| format!("[user]\n{lines}"))
}
