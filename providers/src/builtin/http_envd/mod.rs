//! `a13n.http-envd`: a daemon that someone else runs, reached over HTTP(S).

use std::time::Duration;

use async_trait::async_trait;
use envd_client::{Credential, Device, Endpoint};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::remote::{self, SessionSettings};
use crate::settings::{self, HostPath, Seconds};
use crate::{Connection, Error, Options, Place, Provider, Result, Role, Spec};

pub(crate) struct HttpEnvd;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Backend {
    endpoint: String,
    #[serde(default)]
    allow_plaintext_private_link: bool,
    ca_file: Option<HostPath>,
    client_cert_file: Option<HostPath>,
    client_key_file: Option<HostPath>,
    /// It has a `NAME: VALUE` on each line.
    headers_file: Option<HostPath>,
    initialization_timeout: Option<Seconds>,
    request_timeout: Option<Seconds>,
    /// Read for the sake of existing settings. The daemon bounds the calls in flight.
    max_in_flight: Option<u32>,
}

struct Listening {
    session: SessionSettings,
    backend: Backend,
    credential: Credential,
    device_id: Option<String>,
    patience: Duration,
}

impl Provider for HttpEnvd {
    fn keys(&self) -> Vec<&str> {
        vec!["a13n.http-envd", "http_envd"]
    }

    fn role(&self) -> Role {
        Role::CallsDaemon
    }

    fn credential_variable(&self) -> Option<&str> {
        Some("EIP_TOKEN")
    }

    fn schema(&self) -> Value {
        settings::schema::<SessionSettings>()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        SessionSettings::read(spec).map(drop)
    }

    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>> {
        let backend: Backend = settings::backend(&options)?;
        // A proxy may serve the daemon under a path.
        let root = url::Url::parse(&backend.endpoint).map_or_else(
            |_| String::new(),
            |mut url| {
                url.set_path("");
                url.into()
            },
        );
        if backend.client_cert_file.is_some() != backend.client_key_file.is_some() {
            return Err(Error::spec(
                "`backend.client_cert_file` and `backend.client_key_file` go together",
            ));
        }
        settings::origin("endpoint", &root, backend.allow_plaintext_private_link)?;
        Ok(Box::new(Listening {
            session: SessionSettings::read(spec)?,
            credential: options.required_credential("a token")?,
            device_id: (!options.takes_any_device)
                .then(|| remote::expected_device(&options))
                .transpose()?,
            patience: remote::patience(&options, backend.initialization_timeout),
            backend,
        }))
    }
}

#[async_trait]
impl Place for Listening {
    async fn connect(&self) -> Result<Connection> {
        let Backend { endpoint, ca_file, request_timeout, .. } = &self.backend;
        let mut endpoint = Endpoint::http(endpoint, self.credential.clone())
            .reconnect_timeout(request_timeout.unwrap_or(Seconds(30.0)).duration());
        if let Some(id) = &self.device_id {
            endpoint = endpoint.expect_device(id);
        }
        if let Some(path) = ca_file {
            let pem = std::fs::read(&**path)
                .map_err(|cause| Error::lacks(format_args!("`backend.ca_file`: {cause}")))?;
            endpoint = endpoint.trust(pem);
        }
        if let (Some(chain), Some(key)) =
            (&self.backend.client_cert_file, &self.backend.client_key_file)
        {
            endpoint = endpoint.client_certificate(&**chain, &**key);
        }
        if let Some(path) = &self.backend.headers_file {
            let headers = eip_settings::read_text(path, 64 << 10)
                .and_then(|text| eip_settings::parse_headers(&text))
                .map_err(|cause| Error::lacks(format_args!("`backend.headers_file`: {cause}")))?;
            endpoint =
                headers.into_iter().fold(endpoint, |it, (name, value)| it.header(name, value));
        }
        let opening = async { self.session.open(&Device::connect(endpoint).await?).await };
        remote::within(self.patience, "the daemon did not answer", opening)
            .await
            .map(Connection::new)
    }
}
