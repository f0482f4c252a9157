//! Globs that start somewhere other than the folder that is searched.

use eip_spec::types::FilePath;

use crate::{Error, Result, Session};

impl Session {
    /// A daemon matches a glob against the paths below a root, so one that is absolute or starts with
    /// `./` or `../` would match nothing. This gives the folder that it starts in, as a path from `root`
    /// or an absolute one, and the glob from there. The folder is empty if it is `root` itself.
    ///
    /// A leading `/` only anchors the glob to `root`, unless its folder exists only as an absolute path.
    pub async fn split_glob(&self, root: &FilePath, glob: &str) -> Result<(String, String)> {
        let root = root.as_str().trim_end_matches('/');
        let below_root = glob.strip_prefix(root).filter(|below| below.starts_with('/'));
        let mut rest = below_root.unwrap_or(glob);
        while let Some(anchored) = rest.strip_prefix('.').filter(|rest| rest.starts_with('/')) {
            rest = anchored;
        }
        let plain = &rest[..rest.find(['*', '?', '[', '{']).unwrap_or(rest.len())];
        let (folder, below) = rest.split_at(plain.rfind('/').unwrap_or(0));
        if below.split('/').any(|name| name == "..") {
            return Err(Error::Invalid(format!(
                "in the glob {glob:.200?}, `..` must come before the first wildcard and the last name"
            )));
        }
        let is_absolute = rest == glob
            && folder.starts_with('/')
            && self.stat(folder).await.is_ok()
            && self.stat(format!("{root}{folder}")).await.is_err();
        Ok(if is_absolute {
            (folder.into(), below.into())
        } else if folder.split('/').any(|name| name == "." || name == "..") {
            (folder.trim_start_matches('/').into(), below.into())
        } else {
            (String::new(), rest.into())
        })
    }
}
