//! The folder that a call is about, within what its Session may reach.

use std::any::Any;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use eip_checkpoints::{Overseer, Workspace};
use eip_files::{Caller, in_words};
use eip_spec::types::{FilePath, Progress, Stage};
use eip_spec::{Cause, Error, ErrorType, RetryHint};
use eip_walk::{Options, Walk};

use crate::base::Outcome;
use crate::base::fence::Fence;
use crate::methods::Op;
use crate::methods::files::Operand;
use crate::methods::files::walk::Fenced;
use crate::sys::confine::Granted;

pub(super) struct Site<'a> {
    op: &'a Op,
    /// Only to word errors with.
    spelled: Operand,
    real: PathBuf,
    has_begun_to_write: AtomicBool,
}

impl<'a> Site<'a> {
    pub(super) fn at(op: &'a Op, path: &FilePath) -> Outcome<Self> {
        let spelled = Operand::target(&Fence::default(), "path", path.clone())?;
        let real =
            real_path(op.fence(), path.as_str().as_ref()).map_err(|cause| spelled.failed(cause))?;
        let site = Self { op, spelled, real, has_begun_to_write: false.into() };
        let is_granted = site.grants().is_none_or(|mut grants| grants.next().is_some());
        if !is_granted || site.hidden().iter().any(|folder| site.real.starts_with(folder)) {
            let refusal =
                site.spelled.refuse(ErrorType::Denied, "is private, or in no grant of the sandbox");
            return Err(refusal.with_cause(Cause::PermissionDenied));
        }
        Ok(site)
    }

    /// In a sandbox, the grants that the folder is in.
    fn grants(&self) -> Option<impl Iterator<Item = &Granted>> {
        let all = self.op.settings().lent.as_ref()?.grants.as_ref()?;
        Some(all.iter().filter(|grant| self.real.starts_with(&grant.path)))
    }

    /// Whoever may only read a folder may not take its checkpoints away.
    pub(super) fn check_writable(&self) -> Outcome<()> {
        if self.grants().is_some_and(|mut grants| !grants.any(|grant| grant.is_writable)) {
            let refusal = self.spelled.refuse(ErrorType::Denied, "the folder is read-only");
            return Err(refusal.with_cause(Cause::ReadOnlyFilesystem));
        }
        let there = self.real.ancestors().find(|folder| folder.exists()).unwrap_or(&self.real);
        self.op.fence().folder_to_fill(there).map(drop).map_err(|cause| self.spelled.failed(cause))
    }

    /// Refuses a folder that is seldom meant, unless it `is_meant`.
    pub(super) fn unless_vast(self, is_meant: bool) -> Outcome<Self> {
        let home = std::env::var_os("HOME").and_then(|home| Path::new(&home).canonicalize().ok());
        let what = match self.real.parent() {
            _ if is_meant => return Ok(self),
            None => "the whole filesystem",
            Some(_) if home.as_ref() == Some(&self.real) => "the home folder",
            Some(_) => return Ok(self),
        };
        let why =
            format_args!("is {what}; name the project's folder, or allow this one (any_folder)");
        Err(self.spelled.refuse(ErrorType::InvalidParams, why))
    }

    pub(super) fn work<T>(&self, work: impl FnOnce(&Workspace) -> io::Result<T>) -> Outcome<T> {
        let stores = self.op.settings().checkpoint_stores().map_err(|cause| {
            let why = format!(
                "no folder can hold checkpoints (checkpoint_directory): {}",
                in_words(&cause)
            );
            Error::new(ErrorType::ProviderUnavailable, why)
        })?;
        let budget = self.op.limits().max_checkpoint_bytes;
        work(&Workspace::new(self.real.clone(), stores, budget, self))
            .map_err(|cause| self.failed(cause))
    }

    fn failed(&self, cause: io::Error) -> Error {
        let mut error = match cause.kind() {
            _ if cause.raw_os_error().is_some() => self.spelled.failed(cause),
            ErrorKind::InvalidInput => self.spelled.refuse(ErrorType::InvalidParams, cause),
            ErrorKind::InvalidData => self.spelled.refuse(ErrorType::IntegrityMismatch, cause),
            _ => self.spelled.failed(cause),
        };
        if self.has_begun_to_write.load(Relaxed) {
            error.message +=
                "; a part may be done, and what was replaced is in the latest checkpoint";
            (error.data.error_type, error.data.retry_hint) =
                (ErrorType::UnknownOutcome, RetryHint::ReconcileFirst);
        }
        error
    }
}

/// The folder need not exist, since a restore can make it.
fn real_path(fence: &Fence, path: &Path) -> io::Result<PathBuf> {
    // The trailing slash makes a file an error.
    let mut real = fence.target(path).and_then(|it| it.join("").canonicalize());
    for there in path.ancestors().skip(1) {
        match &real {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                let rest = path.strip_prefix(there).map_err(io::Error::other)?;
                real = fence.target(there).and_then(|it| it.canonicalize()).map(|it| it.join(rest));
            }
            _ => break,
        }
    }
    real
}

impl Caller for Site<'_> {
    fn proceed(&self) -> io::Result<()> {
        self.op.proceed()
    }

    fn spare_file(&self) -> io::Result<File> {
        self.op.spare_file()
    }

    fn hidden_name(&self, folder: &Path) -> (OsString, Box<dyn Any + Send + Sync>) {
        self.op.hidden_name(folder)
    }

    fn admit(&self, folder: &File) -> io::Result<()> {
        self.op.admit(folder)
    }
}

impl Overseer for Site<'_> {
    fn begin(&self, stage: Stage, total: u64) {
        self.has_begun_to_write.fetch_or(stage == Stage::Writing, Relaxed);
        let id = self.op.context.operation_id.clone();
        self.op.resources.progress.lock().insert(id, Progress::new(stage, 0, total));
    }

    fn advance(&self, amount: u64) {
        if let Some(progress) =
            self.op.resources.progress.lock().get_mut(&self.op.context.operation_id)
        {
            progress.done = progress.done.saturating_add(amount);
        }
    }

    fn hidden(&self) -> Vec<PathBuf> {
        let (settings, rules) = (self.op.settings(), self.op.fence().rules());
        let fenced = rules.into_iter().flat_map(|rules| &rules.hidden);
        let runtime = self.op.common().runtime.path().to_owned();
        let named = fenced.chain(&settings.private_files).cloned();
        named.chain(settings.real_private_files()).chain([runtime]).collect()
    }

    fn owns(&self, folder: &Path) -> bool {
        crate::sys::confine::is_blank_folder(folder)
    }

    fn walk(&self, root: &Path, options: Options) -> io::Result<Walk> {
        Walk::new(root, options, Fenced::of(self.op))
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        self.op.resources.progress.lock().remove(&self.op.context.operation_id);
    }
}
