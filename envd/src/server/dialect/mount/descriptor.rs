//! The Device and its boundary, in this dialect's terms.

use eip_spec::types::{Access, EgressMode, Sandbox};
use eip_spec::{Error, ErrorType, Method, Scope};
use serde_json::{Value, json};

use crate::base::Outcome;
use crate::config::{Mount, Mounts};
use crate::server::device::Device;
use crate::server::dialect::remove;

pub(super) fn has(method: Method) -> bool {
    let is_later = method.is_extension()
        || method.name().starts_with("computer.")
        || matches!(
            method,
            Method::SessionAttach | Method::SessionKeepalive | Method::EgressUpdate
        );
    method == Method::Initialize || method.scope() == Scope::Session && !is_later
}

pub(super) fn describe(device: &Device, mounts: &Mounts) -> Value {
    let settings = device.settings();
    let current = device.common.session_descriptor("", &settings.working_directory);
    let is_restricted = matches!(settings.boundary.sandbox, Sandbox::Restricted { .. });
    let is_denied = settings.boundary.egress == EgressMode::Deny;
    let mount = |mount: &Mount| {
        let is_root = mounts.all.len() == 1 || mounts.root_id.as_ref() == Some(&mount.id);
        json!({
            "mount_id": mount.id,
            "logical_root": if is_root { "/".into() } else { format!("/{}", mount.id) },
            "writable": mount.access == Access::ReadWrite,
            "supports_atomic_replace": mount.access == Access::ReadWrite,
            "max_file_bytes": settings.limits.max_file_bytes,
        })
    };
    // A host takes the first mount whose logical root holds a path, so `/` comes last.
    let mut listed: Vec<_> = mounts.all.iter().map(mount).collect();
    listed.sort_by_key(|mount| mount["logical_root"] == "/");
    let methods =
        Method::ALL.iter().copied().filter(|&method| has(method) && device.common.offers(method));
    let either = |restricted, open| if is_restricted { restricted } else { open };
    let mut descriptor = json!({
        "environment_id": settings.device_id,
        "generation": device.common.generation,
        "mounts": listed,
        "root_mount_id": mounts.root_id,
        "shell_profiles": current.shell_profiles,
        "limits": current.limits,
        "available_methods": methods.map(Method::name).collect::<Vec<_>>(),
        "execution_features": current.execution_features,
        "isolation": {
            "mode": either("required", "disabled"),
            // This dialect has one name for namespaces on Linux.
            "backend": either("linux_bubblewrap", "outer_host"),
            "filesystem_containment": is_restricted,
            "process_containment": is_restricted,
            "network_containment": is_denied,
            "network_policy": if is_denied { "deny" } else { "host" },
            "cleanup_guarantee": either("namespace_complete", "outer_host"),
        },
    });
    remove(descriptor.get_mut("limits"), &["max_file_bytes"]);
    // This client fills each frame to the limit, and its WebSocket host refuses to send a larger one.
    descriptor["limits"]["max_transfer_frame_bytes"] =
        settings.limits.max_transfer_frame_bytes.min(1 << 20).into();
    descriptor["execution_features"]["per_command_network_deny"] =
        (is_denied && settings.execution.is_some()).into();
    descriptor
}

/// A command may ask for no network only where none has any.
pub(super) fn settle_network(device: &Device, params: &mut Value) -> Outcome<()> {
    let asked = params
        .get_mut("request")
        .and_then(Value::as_object_mut)
        .and_then(|request| request.remove("network"));
    let refuse = |kind, why| Err(Error::new(kind, why).with_field("network"));
    match asked.as_ref().map(Value::as_str) {
        None | Some(Some("configured")) => Ok(()),
        Some(Some("deny")) if device.settings().boundary.egress == EgressMode::Deny => Ok(()),
        Some(Some("deny")) => {
            refuse(ErrorType::Unsupported, "this environment cannot deny one command the network")
        }
        _ => refuse(ErrorType::InvalidParams, "network: must be `configured` or `deny`"),
    }
}
