//! Starting a program in the Pod.

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use kube::api::AttachParams;
use tokio_util::io::ReaderStream;

use super::cluster::Slot;
use crate::guest::scripted::Starter;
use crate::guest::{Pipes, Printed};
use crate::{Error, Result};

const BUFFER_BYTES: usize = 256 << 10;

pub(super) struct Exec {
    pub(super) slot: Slot,
    pub(super) uid: String,
    /// Without one, the Pod must have only one.
    pub(super) container: Option<String>,
}

#[async_trait]
impl Starter for Exec {
    async fn start(&self, argv: &[String]) -> Result<Pipes> {
        let slot = &self.slot;
        // An exec goes by name alone.
        let pod = slot.get().await?.filter(|pod| pod.metadata.uid.as_ref() == Some(&self.uid));
        let pod = pod.ok_or_else(|| Error::missing(format_args!("Pod {slot} is gone")))?;
        if let Some(status) = pod
            .status
            .filter(|status| matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")))
        {
            return Err(Error::stopped(format_args!(
                "Pod {slot} has ended: {:.1000}",
                status.message.unwrap_or_default()
            )));
        }
        let streams = AttachParams { container: self.container.clone(), ..AttachParams::default() }
            .stdin(true)
            .max_stdin_buf_size(BUFFER_BYTES)
            .max_stdout_buf_size(BUFFER_BYTES);
        let mut process = slot.ask("exec in", slot.exec.exec(&slot.name, argv, &streams)).await?;
        let (Some(stdin), Some(stdout), Some(stderr), Some(status)) =
            (process.stdin(), process.stdout(), process.stderr(), process.take_status())
        else {
            return Err(Error::failure("the cluster did not attach to the program"));
        };
        let stdout = ReaderStream::with_capacity(stdout, BUFFER_BYTES).map_ok(Printed::Out);
        let ending = stream::once(async move {
            // Dropping it would end the streams.
            let _attached = process;
            let failure = status.await.and_then(|status| status.message);
            Ok(Printed::Err(failure.unwrap_or_default().into()))
        });
        Ok(Pipes::new(
            stream::select(stdout, ReaderStream::new(stderr).map_ok(Printed::Err)).chain(ending),
            stdin,
        ))
    }
}
