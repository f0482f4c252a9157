//! An OpenEnv environment's service, and the port that leads to it.

use std::sync::Arc;

use eip_providers::openenv::{App, Service};
use eip_providers::{Access, Store};
use envd_client::Forward;
use pyo3::prelude::*;
use serde::Deserialize;

use crate::call::Call;
use crate::failure::Result;
use crate::place::Stay;
use crate::request::seconds;
use crate::runtime::Owned;

#[derive(Deserialize)]
pub(crate) struct Choice {
    name: Option<String>,
    app: Option<String>,
    port: u16,
    trust: bool,
    start_timeout: Option<f64>,
}

#[pyclass(frozen, module = "eip._native")]
pub(crate) struct Served {
    #[pyo3(get)]
    url: String,
    parts: Owned<(Service, Forward)>,
}

pub(crate) async fn serve(stay: Arc<Stay>, choice: Choice) -> Result<Served> {
    let session = stay.session()?.session();
    let mut access = Access::default();
    access.trusts_all = choice.trust;
    let app = match &choice.name {
        Some(name) => Store::for_user()?.openenv(name, &access).await?,
        None => App::in_guest(&session, choice.app.as_deref()).await?,
    };
    let patience = choice.start_timeout.map(seconds).transpose()?;
    let service = Service::start(&session, &app, patience).await?;
    let forward = match service.forward(choice.port).await {
        Ok(forward) => forward,
        Err(error) => {
            service.stop().await;
            return Err(error.into());
        }
    };
    let url = format!("http://{}", forward.address());
    Ok(Served { url, parts: Owned::new((service, forward))? })
}

#[pymethods]
impl Served {
    fn stop(&self) -> Result<Call> {
        let parts = self.parts.share()?;
        Ok(Call::new(async move {
            parts.0.stop().await;
            Ok(())
        }))
    }
}
