//! What the tools hold within one Session.

use eip_spec::types::{FilePath, Observation};
use parking_lot::Mutex;

use super::check::Survey;
use super::{Failure, Terms, Tool, jobs};
use crate::{Result, Session};

/// Each tool is a method of this. All that it holds ends with its Session.
pub(super) struct Workbench {
    pub(super) session: Session,
    pub(super) directory: FilePath,
    pub(super) terms: Terms,
    pub(super) survey: Survey,
    pub(super) jobs: Mutex<jobs::Jobs>,
    #[cfg(feature = "runtimes")]
    pub(super) runtimes: super::runtimes::Runtimes,
    /// Present if `diff` or `undo` is served. The next Session's bench shares it.
    #[cfg(feature = "checkpoints")]
    pub(super) history: Option<std::sync::Arc<Mutex<super::history::History>>>,
    /// Patches take turns, so that they do not make each other start again.
    pub(super) changing: tokio::sync::Mutex<()>,
    /// The last screenshot that the model was shown.
    pub(super) seen: tokio::sync::Mutex<Option<Observation>>,
}

impl Workbench {
    pub(super) async fn open(
        session: Session,
        directory: &str,
        tools: &[Tool],
        terms: Terms,
    ) -> Result<Self> {
        let survey = Survey::take(&session, tools).await?;
        let directory = session.resolve(survey.expand(directory))?;
        Ok(Self {
            session,
            directory,
            terms,
            survey,
            jobs: Mutex::default(),
            #[cfg(feature = "runtimes")]
            runtimes: super::runtimes::Runtimes::new(tools),
            #[cfg(feature = "checkpoints")]
            history: (Tool::FOR_CHECKPOINTS.iter().any(|tool| tools.contains(tool)))
                .then(|| super::history::History::new().into()),
            changing: ().into(),
            seen: None.into(),
        })
    }

    /// In the same folder, even if that is gone, so that a command can make it again.
    pub(super) async fn succeeded_in(&self, session: Session, tools: &[Tool]) -> Result<Self> {
        let next = Self::open(session, self.directory.as_str(), tools, self.terms).await?;
        #[cfg(feature = "runtimes")]
        next.runtimes.add(self.runtimes.declared());
        #[cfg(feature = "checkpoints")]
        let next = Self { history: self.history.clone(), ..next };
        Ok(Self { jobs: self.jobs.lock().successor().into(), ..next })
    }

    pub(super) async fn locate(&self, path: &str) -> Result<FilePath, Failure> {
        if path.trim().is_empty() {
            return Err("path must not be blank".into());
        }
        Ok(self.session.locate_from(&self.directory.path, &self.survey.expand(path)).await?)
    }
}
