//! What Git needs in a checkout, beside the checkout itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use eip_walk::git_config::assignments;
use envd_client::Session;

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

/// The files, by their paths in a home folder, that make Git behave as it does for the user in `folder`:
/// their name and address, and their own list of what to ignore. They hold nothing else of the user's.
///
/// Git is asked, because these may depend on the folder, through `includeIf`.
pub(crate) async fn home_files(folder: &Path) -> Vec<(&'static str, Vec<u8>)> {
    let mut git = tokio::process::Command::new("git");
    git.args([
        "config",
        "--null",
        "--show-scope",
        "--get-regexp",
        r"^(user\.(name|email)|core\.excludesfile)$",
    ]);
    let listed = git.current_dir(folder).stdin(Stdio::null()).output().await;
    let listed =
        String::from_utf8_lossy(&listed.map(|it| it.stdout).unwrap_or_default()).into_owned();
    let usual = std::env::var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty());
    let mut list = PathBuf::from(usual.unwrap_or("~/.config".into())).join("git/ignore");
    let (mut identity, mut fields) = (String::new(), listed.split('\0'));
    while let (Some(scope), Some(setting)) = (fields.next(), fields.next()) {
        match setting.split_once('\n').unwrap_or_default() {
            // A repository's own setting could name any file of the user's.
            ("core.excludesfile", path) if ["system", "global"].contains(&scope) => {
                list = path.into()
            }
            (name @ ("user.name" | "user.email"), value) => {
                let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
                identity += &format!("\t{} = \"{value}\"\n", &name["user.".len()..]);
            }
            _ => {}
        }
    }
    let list = eip_settings::expand_home(list)
        .ok()
        .and_then(|it| eip_settings::read_bytes(&it, 1 << 20).ok());
    let identity = (!identity.is_empty()).then(|| format!("[user]\n{identity}").into_bytes());
    // Git reads these before `~/.gitconfig`, so an image's own settings win.
    [(".config/git/config", identity), (".config/git/ignore", list)]
        .into_iter()
        .filter_map(|(name, content)| Some((name, content?)))
        .collect()
}

/// Puts those in a guest's `home`, unless it has the same already.
pub(crate) async fn furnish_home(
    session: &Session,
    home: &str,
    files: Vec<(&str, Vec<u8>)>,
) -> envd_client::Result<()> {
    for (name, content) in files {
        session.furnish(format!("{home}/{name}"), content).await?;
    }
    Ok(())
}
