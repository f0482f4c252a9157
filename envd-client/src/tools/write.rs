//! `write`.

use eip_spec::ErrorType;
use eip_spec::types::{FileKind, FileStat};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Answer, Workbench};

#[derive(Deserialize, JsonSchema)]
pub(super) struct Write {
    /// The file.
    path: String,
    /// All of its new content.
    content: String,
}

impl Workbench {
    pub(super) async fn write(&self, Write { path, content }: Write) -> Answer {
        if path.ends_with('/') {
            return Err("path must name a file, and not end in `/`".into());
        }
        let path = self.resolve(&path)?;
        let there =
            self.session.call(FileStat { path: path.clone(), follow_symlinks: false }).await;
        match there.map(|there| there.info.kind) {
            Ok(FileKind::File) => _ = self.session.write(path.as_str(), &content).await?,
            // Only this way follows a link. It also says what is wrong with a folder.
            Ok(_) => self.change(&path, |_| Ok(content.clone())).await?,
            Err(_) => {
                match self.session.create_dir_all(format!("{}/..", path.as_str())).await {
                    Err(error) if error.is(ErrorType::Conflict) => {
                        return Err(
                            format!("parent is not a directory: `{}`", path.as_str()).into()
                        );
                    }
                    made => _ = made?,
                }
                self.session.write(path.as_str(), &content).await?;
            }
        }
        Ok(format!("Wrote {} bytes to {}.", content.len(), path.as_str()))
    }
}
