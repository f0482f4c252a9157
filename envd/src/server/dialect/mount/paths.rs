//! Mount paths to native ones, and back. It is the Session's fence that keeps them beneath their roots.

use std::path::Path;

use eip_spec::{DevicePath, Error, ErrorType, Method};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::base::Outcome;
use crate::config::Mounts;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MountPath {
    mount_id: String,
    path: DevicePath,
}

pub(super) fn to_engine(method: Method, params: &mut Value, mounts: &Mounts) -> Outcome<()> {
    let operation = method.name().trim_start_matches("file.");
    if params.get("request").is_some_and(|request| request["cwd"].is_null()) {
        return Err(Error::new(ErrorType::InvalidParams, "cwd: is required").with_field("cwd"));
    }
    let places = ["/path", "/root", "/source", "/destination"].map(|place| (place, operation));
    let of_commands = [
        ("/request/cwd", "command_cwd"),
        ("/request/command/executable_spec/path", "executable_source"),
    ];
    for (place, operation) in places.into_iter().chain(of_commands) {
        let (Some(given), Some(field)) = (params.pointer_mut(place), place.rsplit('/').next())
        else {
            continue;
        };
        let refuse =
            |kind, why: String| Error::new(kind, format!("{field}: {why:.300}")).with_field(field);
        let MountPath { mount_id, path } = MountPath::deserialize(&*given)
            .map_err(|cause| refuse(ErrorType::InvalidParams, cause.to_string()))?;
        let mount = mounts.all.iter().find(|mount| mount.id == mount_id);
        let mount = mount
            .ok_or_else(|| refuse(ErrorType::NotFoundOrDenied, "there is no such mount".into()))?;
        // A copy only reads its source.
        let operation =
            if (method, field) == (Method::FileCopy, "source") { "open_reader" } else { operation };
        if !mount.allows(operation) {
            return Err(refuse(
                ErrorType::Denied,
                format!("the mount does not allow `{operation}`"),
            ));
        }
        let native = match path.as_str() {
            "/" => mount.root.clone(),
            below => [mount.root.trim_end_matches('/'), below].concat(),
        };
        *given = json!({ "path": native });
    }
    Ok(())
}

/// No map in a reply has keys of a user's, so a field can be known by its name.
pub(super) fn to_client(value: &mut Value, mounts: Option<&Mounts>) {
    let all = || mounts.into_iter().flat_map(|mounts| &mounts.all);
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| to_client(item, mounts)),
        Value::Object(fields) => {
            if let Some(Value::String(native)) = fields.get("path") {
                let inside = all().find_map(|mount| {
                    Some((mount, Path::new(native).strip_prefix(&mount.root).ok()?))
                });
                *value = json!(inside.map(|(mount, below)| json!({ "mount_id": mount.id, "path": Path::new("/").join(below) })));
                return;
            }
            fields.remove("session_id");
            if let Some(id) = fields.remove("device_id") {
                fields.insert("environment_id".into(), id);
            }
            for (key, field) in fields {
                match (&**key, field) {
                    ("message" | "safe_detail", Value::String(text)) => {
                        for mount in all().filter(|mount| mount.root != "/") {
                            *text = text
                                .replace(&format!("{}/", mount.root), "/")
                                .replace(&mount.root, "/");
                        }
                    }
                    (_, field) => to_client(field, mounts),
                }
            }
        }
        _ => {}
    }
}
