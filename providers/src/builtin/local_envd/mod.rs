//! `a13n.local-envd`: a private daemon on stdio for each entry.

mod config;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use async_trait::async_trait;
use envd_client::{Device, Endpoint};
use serde_json::Value;

use self::config::Launch;
use crate::{
    Category, Connection, Egress, Error, Options, Place, Provider, Result, Spec, Status, remote,
    settings,
};

pub(crate) struct LocalEnvd;

impl Provider for LocalEnvd {
    fn keys(&self) -> Vec<&str> {
        vec!["a13n.local-envd", "local_envd"]
    }

    fn schema(&self) -> Value {
        config::schema()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        config::Form::read(spec).map(drop)
    }

    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>> {
        options.refuse_state()?;
        Ok(Box::new(config::Form::read(spec)?.launch(settings::backend(&options)?, &options)?))
    }
}

#[async_trait]
impl Place for Launch {
    async fn connect(&self) -> Result<Connection> {
        let program = self.find_executable()?;
        let policy = self.egress.as_ref().map(Egress::policy).transpose()?;
        let private = tempfile::Builder::new()
            .prefix(".eip-envd-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir();
        let (daemon, private) = private
            .and_then(|private| Ok((self.command(&program, private.path())?, private)))
            .map_err(|cause| {
                Error::failure(format_args!("cannot make a private folder: {cause}"))
            })?;
        let connecting = async {
            Device::connect(Endpoint::stdio(daemon)).await.map_err(|error| {
                let log = fs::read_to_string(private.path().join("log")).unwrap_or_default();
                match log.lines().last() {
                    Some(complaint) => {
                        Error::failure(format_args!("{program:?} did not start: {complaint:.1000}"))
                    }
                    None => error.into(),
                }
            })
        };
        let device = remote::within(self.patience, "the daemon did not start", connecting).await?;
        let opened = match policy {
            None => self.session.open(&device).await,
            policy => device.open_session_with(|it| it.egress = policy).await.map_err(Error::from),
        };
        let session = match opened {
            Ok(session) => session,
            Err(error) => {
                device.close().await;
                return Err(error);
            }
        };
        Ok(Connection::new(session).then(async move {
            private
                .close()
                .map_err(|cause| Error::new(Category::Cleanup, "provider_cleanup_failed", cause))
        }))
    }

    async fn reconcile(&self) -> Result<Status> {
        Ok(Status::Stopped)
    }

    async fn destroy(&self) -> Result<()> {
        Ok(())
    }
}

impl Launch {
    fn find_executable(&self) -> Result<PathBuf> {
        let from_variable = || std::env::var_os("A13N_ENVD_EXECUTABLE").map(PathBuf::from);
        let named = self.executable.clone().or_else(from_variable);
        let named = named.map(settings::host_path).transpose()?;
        let found =
            named.or_else(|| ["a13n-envd", "envd"].into_iter().find_map(crate::guest::on_path));
        match found {
            Some(path) if path.is_file() => Ok(path),
            Some(path) => Err(Error::lacks(format_args!("there is no daemon at {path:?}"))),
            None => Err(Error::lacks(
                "there is no `a13n-envd` or `envd` on PATH; install one, or set A13N_ENVD_EXECUTABLE",
            )),
        }
    }

    fn command(&self, program: &Path, private: &Path) -> std::io::Result<Command> {
        let config = private.join("config.json");
        fs::write(&config, self.daemon_keys.to_string())?;
        let mut daemon = crate::piped::daemon(program);
        daemon.arg("--config").arg(config).env("A13N_ENVD_RUNTIME_DIR", private.join("runtime"));
        daemon.stderr(File::create(private.join("log"))?);
        Ok(daemon)
    }
}
