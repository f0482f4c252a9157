//! `eip info`.

use anyhow::Result;
use envd_client::Session;
use indicatif::BinaryBytes;

use crate::output::Printer;

pub(crate) async fn info(session: &Session, json: bool) -> Result<u8> {
    let (device, extensions) =
        (session.device().descriptor(), session.device().extensions().await?);
    let (own, mut printer) = (session.descriptor(), Printer::new()?);
    if json {
        printer
            .json(
                &serde_json::json!({ "device": device, "session": own, "extensions": extensions }),
            )
            .await?;
        printer.finish().await?;
        return Ok(0);
    }
    let system = device.system_info.as_ref().map(|system| {
        let name = system.os_version.clone().unwrap_or_else(|| system.os.to_string());
        [Some(name), system.kernel_version.clone(), system.architecture.clone()]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(", ")
    });
    let shells: Vec<_> = own
        .shell_profiles
        .iter()
        .map(|shell| format!("{} ({})", shell.profile_id, shell.display_name))
        .collect();
    let limits = &own.limits;
    let commands = match own.available_methods.iter().any(|method| method == "process.start") {
        true => format!(
            "{} at once, {} of output per stream",
            limits.max_processes,
            BinaryBytes(limits.max_output_bytes_per_stream)
        ),
        false => "not offered".into(),
    };
    let rows = [
        ("device", Some(device.device_id.clone())),
        ("name", device.display_name.clone()),
        ("description", device.description.clone()),
        ("daemon", extensions.map(|daemon| format!("{} {}", daemon.name, daemon.version))),
        ("system", system),
        (
            "user",
            own.boundary
                .identity
                .as_ref()
                .map(|user| format!("uid {}, gid {}", user.uid, user.gid)),
        ),
        ("directory", Some(own.working_directory.to_string())),
        (
            "confinement",
            Some(format!("backend {}, network {}", own.boundary.backend, own.boundary.egress)),
        ),
        ("commands", Some(commands)),
        ("shells", (!shells.is_empty()).then(|| shells.join(", "))),
        ("files", Some(format!("up to {}", BinaryBytes(limits.max_file_bytes)))),
    ];
    for (label, value) in rows.into_iter().filter_map(|(label, value)| Some((label, value?))) {
        printer.line(format_args!("{label:12} {value}")).await?;
    }
    printer.finish().await?;
    Ok(0)
}
