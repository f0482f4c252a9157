//! What a relay adds to its hosts' Sessions: a folder, variables, a timeout and files.

use std::collections::BTreeMap;
use std::time::Duration;

use eip_spec::envelope::{self, Request};
use eip_spec::types::*;
use eip_spec::{Call, DevicePath, Method};
use serde_json::value::RawValue;

use crate::{Error, Result, Session, millis};

#[derive(Default)]
pub(super) struct Terms {
    directory: Option<DevicePath>,
    variables: BTreeMap<String, String>,
    timeout: Option<Duration>,
    files: Vec<(String, Vec<u8>)>,
    is_controlled: bool,
}

impl Terms {
    pub(super) fn of(model: &Session) -> Result<Self> {
        // A host's own policy can only be narrower than that of every public name.
        let egress = model.descriptor().egress.as_ref();
        if egress.is_some_and(|it| {
            it.destinations != EgressDestinations::Public {} || !it.secrets.is_empty()
        }) {
            let why = "a Session's secrets and destinations cannot be relayed, because each host opens its own";
            return Err(Error::Invalid(why.into()));
        }
        if model.user().is_some() {
            let why = "a Session's user cannot be relayed, because hosts would get the daemon's";
            return Err(Error::Invalid(why.into()));
        }
        let (directory, defaults) = (&model.descriptor().working_directory, model.defaults());
        let is_default = *directory == model.device().descriptor().default_working_directory;
        Ok(Self {
            directory: (!is_default).then(|| directory.clone()),
            variables: defaults.environment.set.clone(),
            timeout: defaults.timeout,
            files: defaults.files.clone(),
            is_controlled: egress.is_some(),
        })
    }

    /// For a Session that is ready. In a sandbox, each has a home folder of its own.
    pub(super) async fn furnish(&self, session: &Session) -> Result<()> {
        let done = session.defaults().files.len();
        for (path, content) in self.files.iter().skip(done).cloned() {
            session.furnish(path, content).await?;
        }
        Ok(())
    }

    /// The Device, as hosts see it.
    pub(super) fn describe(&self, mut descriptor: DeviceDescriptor) -> DeviceDescriptor {
        if let Some(directory) = &self.directory {
            descriptor.default_working_directory = directory.clone();
        }
        descriptor
    }

    /// The params to send on. Those that do not fit their method are left for the daemon to refuse.
    pub(super) fn params(&self, method: Option<Method>, request: &Request) -> Box<RawValue> {
        let has_variables = !self.variables.is_empty();
        let edited = match method {
            Some(Method::SessionOpen) if self.directory.is_some() || self.is_controlled => {
                edit(request, |open: &mut SessionOpen| {
                    open.working_directory =
                        open.working_directory.take().or(self.directory.clone());
                    if self.is_controlled && open.egress.is_none() {
                        open.egress = Some(EgressPolicy::new(EgressDestinations::Public {}));
                    }
                })
            }
            Some(Method::XSessionOpen) if self.directory.is_some() => {
                edit(request, |open: &mut XSessionOpen| {
                    open.working_directory =
                        open.working_directory.take().or(self.directory.clone());
                })
            }
            Some(Method::ShellExec) if has_variables || self.timeout.is_some() => {
                edit(request, |ShellExec { request }| {
                    self.add_variables(&mut request.environment);
                    let limit = &mut request.limits.wall_time_ms;
                    *limit = limit.or(self.timeout.map(millis));
                })
            }
            Some(Method::ProcessStart) if has_variables => {
                edit(request, |ProcessStart { request }| {
                    self.add_variables(&mut request.environment);
                })
            }
            Some(Method::XProcessStart) if has_variables => {
                edit(request, |start: &mut XProcessStart| {
                    self.add_variables(&mut start.request.environment);
                })
            }
            Some(Method::XShellRun) if has_variables => {
                edit(request, |run: &mut XShellRun| self.add_variables(&mut run.environment))
            }
            _ => None,
        };
        edited.unwrap_or_else(|| request.params.to_owned())
    }

    fn add_variables(&self, environment: &mut CommandEnvironment) {
        for (name, value) in &self.variables {
            if !environment.unset.contains(name) {
                environment.set.entry(name.clone()).or_insert_with(|| value.clone());
            }
        }
    }
}

fn edit<P: Call>(request: &Request, change: impl FnOnce(&mut P)) -> Option<Box<RawValue>> {
    let (context, mut params) = request.params().ok()?;
    change(&mut params);
    Some(envelope::params(context.as_ref(), &params))
}
