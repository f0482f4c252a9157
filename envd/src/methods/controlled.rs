//! What a Session's methods know of its gateway. No secret is among that.

use std::collections::BTreeMap;

use eip_spec::types::EgressStatus;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Controlled {
    pub(crate) status: EgressStatus,
    /// The variables that name the files of its authority.
    pub(crate) trust: BTreeMap<String, String>,
}

impl Controlled {
    /// Every command gets these, and no request may change them.
    pub(super) fn variables(&self) -> BTreeMap<String, String> {
        let sentinels = self.status.secrets.iter().map(|it| (it.env.clone(), it.sentinel.clone()));
        self.trust.clone().into_iter().chain(sentinels).collect()
    }
}
