//! From the flags to a target, and the person at the terminal.

use std::io::{IsTerminal, Read};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use eip_providers::{Access, Category, Definition, Operator, Progress, Setup, Target, async_trait};
use envd_client::{Credential, Token};
use indicatif::{BinaryBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::args::{Action, Connection};
use crate::output::{confirm, show};

impl Connection {
    pub(crate) fn setup(&self) -> Setup {
        let mut setup = Setup::default();
        setup.mounts = self.mounts.clone();
        setup.uses_entrypoint = self.entrypoint;
        setup.local.is_sandboxed = self.sandbox;
        setup.local.readable = self.allow_read.clone();
        setup.local.writable = self.allow_write.clone();
        setup.local.hidden = self.hide.clone();
        setup.local.has_no_network = self.no_network;
        let egress = &mut setup.local.egress;
        egress.allow_hosts = self.allow_host.clone();
        egress.secrets = self.secrets.clone();
        egress.resolve = self.resolve.clone();
        egress.ca_file = self.ca_file.clone();
        egress.log = self.egress_log.clone();
        egress.record_only = self.egress_record_only;
        setup.local.has_desktop = self.desktop;
        setup
    }

    /// `action` is what it will be used for, if that is only one thing.
    pub(crate) fn target(&self, action: Option<&Action>) -> Result<Target> {
        let (mut setup, mut access) = (self.setup(), self.access()?);
        setup.local.has_metrics = matches!(action, Some(Action::Info));
        setup.local.has_desktop |=
            self.on == "local" && matches!(action, Some(Action::Screenshot(_)));
        access.overrides.starts_nothing = matches!(
            action,
            Some(Action::Ps | Action::Logs { .. } | Action::Kill { .. } | Action::Sessions { .. })
        );
        // These would keep a standby from other calls for long, or move many bytes through it.
        let is_long = matches!(
            action,
            None | Some(
                Action::Cp(_)
                    | Action::Forward { .. }
                    | Action::Shell { .. }
                    | Action::Stdio
                    | Action::Sync(_)
                    | Action::Watch(_)
            )
        );
        let is_unwanted = std::env::var_os("EIP_NO_STANDBY").is_some_and(|it| !it.is_empty());
        access.standby = std::env::current_exe().ok().filter(|_| !is_long && !is_unwanted);
        Ok(setup.target(&self.on, access)?)
    }

    pub(crate) fn access(&self) -> Result<Access> {
        let mut access = Access::default();
        access.overrides.image = self.image.clone();
        access.overrides.url = self.url.clone();
        access.overrides.variables = self.variables.iter().cloned().collect();
        access.overrides.start_timeout = self.start_timeout;
        if let Some(path) = &self.token_file {
            let read = || anyhow::Ok(eip_settings::decode(&read_small(path)?)?.parse::<Token>()?);
            let token = read().with_context(|| format!("token file {path:?}"))?;
            // A pipe gives its token only once.
            let is_file = path.is_file() && !path.starts_with("/dev") && !path.starts_with("/proc");
            access.overrides.credential =
                Some(if is_file { Credential::from_file(path) } else { token.into() });
        }
        access.hub_url = self.hub.clone();
        let is_url = access.remote_hub().is_some()
            || self
                .on
                .split_once("://")
                .is_some_and(|(scheme, _)| scheme.to_lowercase().starts_with("http"));
        ensure!(
            is_url || self.headers.is_empty() && self.client_cert.is_none(),
            "--header and --client-cert are for `--on URL`; a name has headers_file and client_cert_file in its backend"
        );
        access.client_certificate =
            self.client_cert.clone().zip(self.client_key.clone()).map(Into::into);
        for header in &self.headers {
            let read = || match header.strip_prefix('@') {
                Some(path) => eip_settings::decode(&read_small(
                    &eip_settings::expand_home(path).map_err(std::io::Error::other)?,
                )?),
                None => Ok(header.clone()),
            };
            access.headers.extend(
                read().and_then(|text| eip_settings::parse_headers(&text)).context("--header")?,
            );
        }
        if let Some(path) = &self.ca_file {
            access.trusted_pem =
                Some(read_small(path).with_context(|| format!("--ca-file {path:?}"))?);
        }
        let trust = std::env::var("EIP_TRUST").unwrap_or_default().to_lowercase();
        access.trusts_all = self.trust || matches!(&*trust, "1" | "true" | "yes");
        access.allows_plaintext = self.allow_plaintext;
        access.operator = Some(Arc::new(Terminal::default()));
        Ok(access)
    }
}

/// It may be a pipe, as from `<(pass show token)`, but not one without end.
fn read_small(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(16 << 20).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[derive(Default)]
struct Terminal {
    spinner: Mutex<Option<ProgressBar>>,
}

#[async_trait]
impl Operator for Terminal {
    async fn trusts(&self, definitions: &[Definition]) -> eip_providers::Result<bool> {
        let effects: String = definitions.iter().map(Definition::effects).collect();
        effects.lines().for_each(show);
        let question = "This came from elsewhere. Trust it?";
        confirm(question.into(), "--trust, or set EIP_TRUST=1").await.map_err(|cause| {
            let why =
                format!("it came from elsewhere, and has not been trusted as it is now: {cause}");
            eip_providers::Error::new(Category::Denied, "provider_environment_untrusted", why)
        })
    }

    fn progress(&self, step: Progress) {
        let message = match step {
            Progress::Pulling { done, total } => {
                format!("pulling the image: {} of {}", BinaryBytes(done), BinaryBytes(total))
            }
            Progress::Initializing => "running the init script".into(),
            Progress::Building => "building the image".into(),
            Progress::Creating => "creating".into(),
            _ => return,
        };
        let mut spinner = self.spinner.lock().unwrap_or_else(PoisonError::into_inner);
        let spinner = spinner.get_or_insert_with(|| {
            let style =
                ProgressStyle::with_template("{spinner} {msg}").expect("the template is valid");
            ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear)
        });
        spinner.set_message(message);
        spinner.enable_steady_tick(Duration::from_millis(100));
    }

    fn entry_ended(&self) {
        self.spinner.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    fn listening(&self, address: SocketAddr, has_new_port: bool) {
        if has_new_port || std::io::stderr().is_terminal() {
            show(&format!("Waiting for: envd dial ws://{address}"));
        }
    }
}
