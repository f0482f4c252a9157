//! What a daemon tells of itself: `eip info`, and its log.

use std::time::Duration;

use anyhow::Result;
use envd_client::spec::Method;
use envd_client::spec::types::{
    DaemonMetrics, DeviceMetrics, MetricsSample, Sandbox, XDeviceCgroup, XDeviceCgroupResult,
    XLogRead,
};
use envd_client::{Device, Session};
use indicatif::BinaryBytes;

use crate::output::Printer;

pub(crate) async fn info(session: &Session, json: bool) -> Result<u8> {
    let (device, extensions) =
        (session.device().descriptor(), session.device().extensions().await?);
    let (own, mut printer) = (session.descriptor(), Printer::new()?);
    let sample = sample(session.device()).await?;
    let group = match session.device().offers(Method::XDeviceCgroup).await? {
        true => Some(session.device().call(XDeviceCgroup::new()).await?),
        false => None,
    };
    if json {
        printer
            .json(
                &serde_json::json!({ "device": device, "session": own, "extensions": extensions, "metrics": sample, "cgroup": group }),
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
        (
            "caveats",
            extensions.map(|daemon| daemon.caveats.join("; ")).filter(|all| !all.is_empty()),
        ),
        ("system", system),
        (
            "user",
            own.boundary
                .identity
                .as_ref()
                .map(|user| format!("uid {}, gid {}", user.uid, user.gid)),
        ),
        ("directory", Some(own.working_directory.to_string())),
        ("sandbox", Some(sandbox(&own.boundary.sandbox))),
        ("network", Some(own.boundary.egress.to_string())),
        ("commands", Some(commands)),
        ("shells", (!shells.is_empty()).then(|| shells.join(", "))),
        ("files", Some(format!("up to {}", BinaryBytes(limits.max_file_bytes)))),
        ("own limits", group.as_ref().and_then(own_limits)),
    ];
    for (label, value) in rows
        .into_iter()
        .chain(sample.iter().flat_map(load))
        .filter_map(|(label, value)| Some((label, value?)))
    {
        printer.line(format_args!("{label:12} {value}")).await?;
    }
    printer.finish().await?;
    Ok(0)
}

/// Those of a container, where the other figures are the whole machine's.
fn own_limits(group: &XDeviceCgroupResult) -> Option<String> {
    let used =
        |figure: Option<String>| figure.map(|it| format!(" ({it} used)")).unwrap_or_default();
    let bytes = |count| BinaryBytes(count).to_string();
    let limits = [
        group.cpu_limit.map(|count| format!("{} processors", (count * 1000.0).round() / 1000.0)),
        group.memory_limit_bytes.map(|it| {
            format!("{} of memory{}", bytes(it), used(group.memory_used_bytes.map(bytes)))
        }),
        group
            .pids_limit
            .map(|it| format!("{it} processes{}", used(group.pids_used.map(|it| it.to_string())))),
    ];
    Some(limits.into_iter().flatten().collect::<Vec<_>>().join(", "))
        .filter(|text| !text.is_empty())
}

fn sandbox(sandbox: &Sandbox) -> String {
    let Sandbox::Restricted { grants, .. } = sandbox else { return "none".into() };
    let grants = grants.iter().map(|grant| format!(", {} ({})", grant.path, grant.access));
    format!("the system's programs{}", grants.collect::<String>())
}

/// A daemon that has only just started gets a moment for its first one.
async fn sample(device: &Device) -> Result<Option<MetricsSample>> {
    let descriptor = device.descriptor();
    if descriptor.available_methods.iter().any(|method| method == "device.metrics") {
        for _ in 0..200 {
            let latest = device
                .call(DeviceMetrics::new(descriptor.device_id.clone(), descriptor.generation))
                .await?;
            if latest.sample.is_some() {
                return Ok(latest.sample);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    Ok(None)
}

fn load(sample: &MetricsSample) -> [(&'static str, Option<String>); 4] {
    let system = &sample.system;
    let busy =
        system.cpu_busy_percent.map(|percent| format!(", {percent:.0}% busy")).unwrap_or_default();
    let free = |(free, total)| format!("{} free of {}", BinaryBytes(free), BinaryBytes(total));
    let local = sample
        .local_filesystems
        .iter()
        .flat_map(|local| &local.filesystems)
        .filter(|_| sample.filesystems.is_empty());
    let disks: Vec<_> = (sample.filesystems.iter().chain(local))
        .filter_map(|(name, seen)| {
            seen.metrics
                .as_ref()
                .map(|disk| format!("{name}: {}", free((disk.available_bytes, disk.total_bytes))))
        })
        .collect();
    let held = |own: &DaemonMetrics| {
        format!("{} Sessions, {} commands", own.sessions, own.processes.unwrap_or(0))
    };
    [
        ("processors", system.logical_cpu_count.map(|count| format!("{count}{busy}"))),
        ("memory", system.memory_available_bytes.zip(system.memory_total_bytes).map(free)),
        ("disks", (!disks.is_empty()).then(|| disks.join("; "))),
        ("holds", sample.daemon.as_ref().map(held)),
    ]
}

/// `eip logs --daemon`.
pub(crate) async fn daemon_log(session: &Session) -> Result<u8> {
    anyhow::ensure!(
        session.device().offers(Method::XLogRead).await?,
        "this daemon keeps no log file; it logs to its stderr, and `--verbose` shows the log of `local`"
    );
    let mut printer = Printer::new()?;
    for line in session.device().call(XLogRead::new()).await?.text.lines() {
        printer.line(line).await?;
    }
    printer.finish().await?;
    Ok(0)
}
