//! What the gateways of all Sessions share.

use std::fmt;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use crate::dial::Dialler;
use crate::journal;
use crate::proxy::Proxies;
use crate::rules::Rules;
use crate::trust::Roots;

/// What an operator decides. The default allows every public name, and no secret.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Each is `HOST[:PORT]`. With any, only these are allowed.
    pub allow_hosts: Vec<String>,
    /// Each is `HOST=ADDRESS`.
    pub resolve: Vec<String>,
    /// More roots for checking servers, in the gateway and in the guest.
    pub ca_file: Option<PathBuf>,
    /// A file that gets a line for each decision.
    pub log: Option<PathBuf>,
    /// Whether a public host that is not among `allow_hosts` is reported, and let through.
    pub record_only: bool,
    /// Whether Sessions may have secrets. Each then has an authority, which its guest must trust.
    pub allow_secrets: bool,
}

/// [`Settings`] that have been checked.
pub struct Gate {
    pub(crate) rules: Rules,
    pub(crate) record_only: bool,
    pub(crate) allow_secrets: bool,
    /// Loading them takes longer than opening a Session, so it is done only if they are needed.
    pub(crate) roots: Option<Roots>,
    pub(crate) dialler: Dialler,
    pub(crate) log: Option<Arc<File>>,
}

impl Gate {
    /// It reads files, and this process's proxy variables.
    pub fn new(settings: &Settings) -> Result<Arc<Self>, String> {
        let rules = Rules::new(&settings.allow_hosts, &settings.resolve)?;
        let needs_roots = settings.allow_secrets || settings.ca_file.is_some();
        let roots = needs_roots
            .then(|| Roots::load(settings.ca_file.as_deref(), settings.allow_secrets))
            .transpose()?;
        Ok(Arc::new(Self {
            rules,
            record_only: settings.record_only,
            allow_secrets: settings.allow_secrets,
            dialler: Dialler::new(Proxies::from_env(roots.as_ref().map(|it| it.client.clone()))),
            roots,
            log: settings.log.as_deref().map(journal::open).transpose()?.map(Arc::new),
        }))
    }

    /// Its hosts and pins.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Gate").field("rules", &self.rules).finish_non_exhaustive()
    }
}
