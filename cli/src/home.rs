//! `~` in the paths that name something in the environment.

use anyhow::Result;
use envd_client::Session;

use crate::args::Action;

/// `cp` expands its own, and so do the tools.
pub(crate) async fn expand(session: &Session, action: &mut Action) -> Result<()> {
    let paths: Vec<&mut String> = match action {
        Action::Run(args) => args.cwd.iter_mut().collect(),
        Action::Cat { paths } => paths.iter_mut().collect(),
        Action::Checkpoint(args) => vec![&mut args.folder],
        Action::Diff(args) => vec![&mut args.folder],
        Action::Ls(args) => vec![&mut args.path],
        Action::Find(args) => vec![&mut args.path],
        Action::Grep(args) => vec![&mut args.path],
        Action::Watch(args) => vec![&mut args.path],
        _ => Vec::new(),
    };
    for path in paths {
        *path = session.expand_home(&*path).await?;
    }
    Ok(())
}
