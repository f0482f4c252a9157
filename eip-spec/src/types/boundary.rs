//! What confines a Device's commands: identity, sandbox and network.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{DevicePath, Sha256Digest};

words! {
    #[non_exhaustive]
    enum EgressMode { Inherit, Deny, Controlled, } + Unrecognized

    #[non_exhaustive]
    enum Backend { Native, LinuxManaged, LinuxBubblewrap, MacosSeatbelt, WindowsMxc, } + Unrecognized

    enum Access { ReadOnly, ReadWrite, }
}

tagged! {
    enum Sandbox by "mode" {
        Disabled {},
        Restricted {
            #[serde(default, skip_serializing_if = "Vec::is_empty")]
            grants: Vec<Grant>,
            #[serde(default, skip_serializing_if = "std::ops::Not::not")]
            full_disk_read: bool,
        },
    }

    enum EgressDestinations by "mode" {
        Public {},
        Allowlist {
            #[serde(default, skip_serializing_if = "Vec::is_empty")]
            hosts: Vec<String>,
        },
    }
}

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct SecretText(pub String);

impl fmt::Debug for SecretText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("[redacted]")
    }
}

objects! {
    struct Boundary {
        sandbox: Sandbox,
        egress: EgressMode,
        privilege_gain_blocked: bool,
        backend: Backend,
        policy_digest: Sha256Digest,
    } optional {
        identity: Option<Identity> = None,
    }

    struct Identity {
        uid: u32,
        gid: u32,
    }

    struct Grant {
        path: DevicePath,
        access: Access,
    }

    struct EgressPolicy {
        destinations: EgressDestinations,
    } optional {
        secrets: Vec<EgressSecret> [..=64] = vec![],
    }

    struct EgressSecret {
        env: String [1..=128],
        value: SecretText,
        inject_hosts: Vec<String> [1..=256],
    }

    struct EgressStatus {
        revision: u64 [1..],
        destinations: EgressDestinations,
    } optional {
        secrets: Vec<EgressSecretStatus> = vec![],
    }

    struct EgressSecretStatus {
        env: String,
        sentinel: String,
    } optional {
        inject_hosts: Vec<String> = vec![],
    }

    /// Changes where the Session's commands may connect, on a Device with controlled egress.
    struct EgressUpdate {
        expected_revision: u64 [1..],
    } optional {
        destinations: Option<EgressDestinations> = None,
        set_secrets: Vec<EgressSecret> [..=64] = vec![],
        remove_secrets: Vec<String> [..=64] = vec![],
    }

    struct EgressUpdateResult {
        egress: EgressStatus,
    }
}

impl Boundary {
    /// Sets `policy_digest` from the other fields.
    #[must_use]
    pub fn sealed(mut self) -> Self {
        let mut policy = serde_json::json!(self);
        if let Some(fields) = policy.as_object_mut() {
            fields.remove("policy_digest");
        }
        self.policy_digest = Sha256Digest::of_json("", policy);
        self
    }
}
