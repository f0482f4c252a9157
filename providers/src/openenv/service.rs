//! An environment's service, from the copying of its files to its end.

use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::{Request, header};
use eip_spec::types::{Overflow, PortAddress, PortInspect, PortProtocol, PortTarget};
use eip_spec::{Method, shell_quoted};
use envd_client::{Child, ErrorType, Forward, Session};
use futures_util::StreamExt;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::folder::{App, Files, LEFT_OUT, is_out_of_reach};
use crate::{Error, Result};

const USUAL_PATIENCE: Duration = Duration::from_secs(120);
const READ_PATIENCE: Duration = Duration::from_secs(30);
/// How long a service whose connection has broken gets to end, so that its log is whole.
const LAST_WORDS: Duration = Duration::from_secs(2);
const LOG_LINES: usize = 20;
const LOG_BYTES: usize = 4000;

/// An environment that is being served on a guest's loopback. It ends with its Session.
#[derive(Debug)]
pub struct Service {
    pub(super) session: Session,
    pub(super) port: u16,
    process: Child,
    copy: Upload,
}

/// The guest's folder with a copy of the files, if there is one. Dropping it removes that.
#[derive(Debug)]
struct Upload(Session, Option<String>);

impl Service {
    /// Copies the app's files to the guest, runs it with the `python3` there, and waits until it is
    /// ready: for two minutes, unless you give another `patience`. It installs nothing.
    pub async fn start(session: &Session, app: &App, patience: Option<Duration>) -> Result<Self> {
        if !session.device().offers(Method::XPortConnect).await? {
            return Err(Error::unsupported("this daemon has no tunnels; `envd` has them"));
        }
        let (session, patience) = (session.queueing(), patience.unwrap_or(USUAL_PATIENCE));
        let mut copy = Upload(session.clone(), None);
        let folder = match &app.files {
            Files::There(folder) => folder.clone(),
            Files::Here(path, package) => {
                let folder = format!("{}/{package}", copy.1.insert(make_folder(&session).await?));
                let mut copying = session.folder_copy();
                for name in LEFT_OUT {
                    copying.exclude(name);
                }
                copying.upload(path, &folder).await?;
                folder
            }
        };
        let port = if allows_any_port(&session).await? { 0 } else { app.port };
        // With `-c`, a file of the environment could stand in for a module that `serve.py` needs.
        let script = format!(
            "cd {} && EIP_SERVE={} exec python3 -uc 'import os, sys; sys.path[:] = filter(None, sys.path); \
             exec(os.environ.pop(\"EIP_SERVE\"))' {} {port}",
            shell_quoted(&folder),
            shell_quoted(include_str!("serve.py")),
            shell_quoted(&app.object),
        );
        let mut command = session.shell(script);
        let process = command.overflow(Overflow::KeepNewest).kill_on_drop(true).spawn().await?;
        let mut service = Self { session, port, process, copy };
        let failure = match timeout(patience, service.until_ready()).await {
            Ok(Ok(())) => return Ok(service),
            Ok(Err(error)) => error,
            Err(_) => Error::timeout(format_args!(
                "the service was not ready within {}",
                humantime::format_duration(patience)
            )),
        };
        let failure = service.with_log(failure).await;
        service.stop().await;
        Err(failure)
    }

    async fn until_ready(&mut self) -> Result<()> {
        let mut line = String::new();
        let mut printed = BufReader::new(AsyncReadExt::take(self.process.stdout(), 100));
        printed.read_line(&mut line).await.map_err(Error::failure)?;
        let port = line.trim().parse();
        self.port = *port.as_ref().unwrap_or(&0);
        let asking = async {
            while port.is_err() || self.get("/health").await.is_err() {
                sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::select! {
            () = asking => Ok(()),
            status = self.process.wait() => {
                Err(Error::failure(format_args!("the service failed to start ({})", status?)))
            }
        }
    }

    /// The JSON Schemas of its `action`, `observation` and `state`.
    pub async fn schemas(&self) -> Result<Value> {
        let body = timeout(READ_PATIENCE, self.get("/schema")).await;
        let body = body.map_err(|_| Error::timeout("the service did not send its schemas"))??;
        serde_json::from_slice(&body).map_err(|_| Error::failure("its /schema is not JSON"))
    }

    async fn get(&self, path: &str) -> Result<Bytes> {
        let failed = |cause: &dyn std::fmt::Display| Error::failure(cause).within(path);
        let tunnel = TokioIo::new(self.session.connect(self.port).await?);
        let (mut client, connection) =
            hyper::client::conn::http1::handshake(tunnel).await.map_err(|it| failed(&it))?;
        let _driving = AbortOnDropHandle::new(tokio::spawn(connection));
        let request = Request::get(path).header(header::HOST, "localhost").body(Body::empty());
        let response = client.send_request(request.map_err(|it| failed(&it))?).await;
        let response = response.map_err(|it| failed(&it))?;
        if !response.status().is_success() {
            return Err(failed(&response.status()));
        }
        to_bytes(Body::new(response.into_body()), 16 << 20).await.map_err(|it| failed(&it))
    }

    /// Lets a port of this machine lead to it, for OpenEnv's own client. With 0, that is any free one.
    pub async fn forward(&self, local_port: u16) -> Result<Forward> {
        Ok(self.session.forward(local_port, self.port).await?)
    }

    /// Waits until it ends or cannot be reached, and says why.
    pub async fn failure(&self) -> Error {
        match self.process.wait().await {
            Ok(status) => {
                self.with_log(Error::failure(format_args!("the service ended ({status})"))).await
            }
            Err(error) => error.into(),
        }
    }

    /// For a fault that the end of the service may have caused.
    pub(super) async fn explain(&self, error: Error) -> Error {
        match timeout(LAST_WORDS, self.process.wait()).await {
            Ok(Ok(status)) => {
                self.with_log(error.advising(format_args!("the service ended ({status})"))).await
            }
            _ => self.with_log(error).await,
        }
    }

    async fn with_log(&self, error: Error) -> Error {
        let mut log = Vec::new();
        let reading = async {
            let mut chunks =
                self.session.child(self.process.handle()).await.ok()?.stderr().so_far();
            while let Some(chunk) = chunks.next().await {
                log.extend_from_slice(&chunk.ok()?);
                log.drain(..log.len().saturating_sub(LOG_BYTES));
            }
            Some(())
        };
        // The error stands without a log that cannot be had.
        _ = timeout(READ_PATIENCE, reading).await;
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.trim().lines().collect();
        match &lines[lines.len().saturating_sub(LOG_LINES)..] {
            [] => error,
            last => error.advising(format_args!("its log ends with:\n  {}", last.join("\n  "))),
        }
    }

    /// Ends it, and removes the copy of its files. What fails is logged.
    pub async fn stop(&self) {
        let stopping = async {
            self.process.kill().await?;
            remove(&self.session, self.copy.1.as_deref()).await
        };
        if let Err(error) = stopping.await {
            tracing::warn!("the service may have left its files in the guest: {error}");
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let (Some(folder), Ok(runtime)) = (self.1.take(), tokio::runtime::Handle::try_current())
        {
            let session = self.0.clone();
            runtime.spawn(async move { remove(&session, Some(&folder)).await });
        }
    }
}

async fn remove(session: &Session, folder: Option<&str>) -> envd_client::Result<()> {
    let Some(folder) = folder else { return Ok(()) };
    match session.remove_dir_all(folder).await {
        Err(error) if error.error_type() == Some(ErrorType::NotFoundOrDenied) => Ok(()),
        removed => removed,
    }
}

/// A private one: among the temporary files, or in the working directory if file calls are kept from those.
async fn make_folder(session: &Session) -> Result<String> {
    for parent in ["${TMPDIR:-/tmp}", "$PWD"] {
        let made =
            session.shell(format!("mktemp -d \"{parent}/eip-openenv-XXXXXX\"")).output().await?;
        let folder = String::from_utf8_lossy(&made.stdout).trim_end_matches('\n').to_owned();
        if !made.status.success() {
            continue;
        }
        match session.stat(&folder).await {
            Err(error) if is_out_of_reach(&error) => {
                session.shell(format!("rmdir {}", shell_quoted(&folder))).status().await?;
            }
            found => return Ok(found.map(|_| folder)?),
        }
    }
    Err(Error::denied("the guest has no folder that the environment's files can be copied to"))
}

async fn allows_any_port(session: &Session) -> Result<bool> {
    let unlikely = PortTarget::new(PortProtocol::Tcp, PortAddress::Loopback, 1);
    match session.call(PortInspect::new(unlikely)).await {
        Err(error) if error.error_type() == Some(ErrorType::Denied) => Ok(false),
        inspected => Ok(inspected.map(|_| true)?),
    }
}
