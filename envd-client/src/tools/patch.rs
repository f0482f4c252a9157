//! `patch`.

use eip_spec::ErrorType;
use eip_spec::types::FilePath;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Answer, Workbench, edits};

const MAX_PATCHED_BYTES: u64 = 64 << 20;
/// How often a file may change under a patch.
const ATTEMPTS: usize = 32;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Patch {
    /// The file.
    path: String,
    #[schemars(description = "One or more blocks, each matched against the file as it is now:\n\
                              <<<<<<< SEARCH\nold text\n=======\nnew text\n>>>>>>> REPLACE")]
    edits: String,
}

impl Workbench {
    pub(super) async fn patch(&self, Patch { path, edits }: Patch) -> Answer {
        let (path, edits) = (self.resolve(&path)?, edits::parse(&edits)?);
        self.change(&path, |old| {
            let old = str::from_utf8(old)
                .map_err(|_| format!("file is not UTF-8: `{}`", path.as_str()))?;
            edits::apply(old, &edits)
                .map_err(|why| format!("{why} `{}` was not changed.", path.as_str()).into())
        })
        .await?;
        let plural = if edits.len() == 1 { "" } else { "s" };
        Ok(format!("Applied {} edit{plural} to {}.", edits.len(), path.as_str()))
    }

    /// Starts again from what another writer has left, rather than overwrite that.
    pub(super) async fn change(
        &self,
        file: &FilePath,
        change: impl Fn(&[u8]) -> Answer,
    ) -> Answer<()> {
        let (session, path) = (&self.session, file.as_str());
        let _turn = self.changing.lock().await;
        for _ in 0..ATTEMPTS {
            if self.expect_file(file).await? > MAX_PATCHED_BYTES {
                return Err(format!(
                    "file is larger than 64 MiB: `{path}`. Use bash to change it."
                )
                .into());
            }
            let attempt = async {
                let old = session.read(path).await?;
                let new = match change(&old) {
                    Ok(new) => new,
                    Err(refusal) => return Ok::<_, crate::Error>(Some(Err(refusal))),
                };
                if self.survey.has_guarded_writes {
                    session.replace(path, old, new).await?;
                } else if session.read(path).await? == old {
                    session.write(path, new).await?;
                } else {
                    return Ok(None);
                }
                Ok(Some(Ok(())))
            };
            match attempt.await {
                Ok(Some(done)) => return done,
                Err(error) if !error.is(ErrorType::Conflict) => return Err(error.into()),
                _ => {}
            }
        }
        Err(format!("something else keeps changing `{path}`, so it was left alone").into())
    }
}
