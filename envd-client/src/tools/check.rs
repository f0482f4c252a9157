//! What the guest has, and what a model is told of it.

use std::time::Duration;

use eip_spec::types::{EgressMode, FileKind, FilePath, Sandbox};
use eip_spec::{ErrorType, Method};

use super::script::CARRIER;
use super::{Tool, Workbench};
use crate::{Error, Result, Session};

/// The home folder, the temporary folder, and the usual programs that are there.
const PROBE: &str = r#"printf '%s\0%s\0' "${HOME-}" "${TMPDIR:-/tmp}"
for program in bash git python3 node cargo go java cc make curl; do
    command -v $program >/dev/null 2>&1 && printf '%s ' $program
done; true"#;

#[derive(Default)]
pub(super) struct Survey {
    home: String,
    pub(super) temporary: String,
    programs: String,
    pub(super) has_extended_start: bool,
    /// The rules for commands that came with `x.process.explain`.
    pub(super) has_later_rules: bool,
    pub(super) can_save_output: bool,
    /// A daemon may allow a request only the variables on a list.
    pub(super) takes_variables: bool,
    pub(super) has_guarded_writes: bool,
}

impl Survey {
    pub(super) async fn take(session: &Session, tools: &[Tool]) -> Result<Self> {
        let (descriptor, device) = (session.descriptor(), session.device());
        let mut lacks = Vec::new();
        for &tool in tools {
            let method = tool.needs();
            let runs_commands =
                matches!(method, Method::ProcessStart | Method::XProcessStart | Method::XShellRun);
            let is_offered = match method.is_extension() {
                true => device.offers(method).await?,
                false => descriptor.available_methods.iter().any(|name| name == method.name()),
            };
            if runs_commands && descriptor.shell_profiles.is_empty() {
                lacks.push(format!("`{}` needs a shell", tool.name()));
            } else if !is_offered && tool == Tool::Computer {
                lacks.push("`computer` needs a desktop, and none is turned on".into());
            } else if !is_offered {
                lacks.push(format!("`{}` needs the method {method}", tool.name()));
            }
        }
        if !lacks.is_empty() {
            return Err(Error::Invalid(format!(
                "the environment cannot serve every tool: {}",
                lacks.join("; ")
            )));
        }
        let mut survey = Self {
            has_extended_start: device.offers(Method::XProcessStart).await?,
            has_later_rules: device.offers(Method::XProcessExplain).await?,
            can_save_output: device.offers(Method::XOutputSave).await?,
            has_guarded_writes: device.offers(Method::XFileOpenWriter).await?,
            ..Self::default()
        };
        if !descriptor.shell_profiles.is_empty() {
            let mut probe = session.shell(PROBE);
            probe.timeout(Duration::from_secs(60));
            let output = match probe.clone().env(CARRIER, "").output().await {
                Err(error) if error.is(ErrorType::Denied) => probe.output().await?,
                output => {
                    survey.takes_variables = true;
                    output?
                }
            };
            let text = String::from_utf8_lossy(&output.stdout);
            let [home, temporary, programs] = text.split('\0').collect::<Vec<_>>()[..] else {
                return Err(Error::Invalid(format!(
                    "the environment's first shell is not a POSIX one ({})",
                    output.status
                )));
            };
            (survey.home, survey.temporary, survey.programs) =
                (home.into(), temporary.into(), programs.trim().into());
        }
        Ok(survey)
    }

    pub(super) fn has_program(&self, name: &str) -> bool {
        self.programs.split(' ').any(|program| program == name)
    }

    pub(super) fn expand(&self, path: &str) -> String {
        match path.strip_prefix('~') {
            Some(rest) if !self.home.is_empty() && (rest.is_empty() || rest.starts_with('/')) => {
                [&self.home, rest].concat()
            }
            _ => path.into(),
        }
    }
}

pub(super) async fn is_folder(session: &Session, path: &FilePath) -> Result<()> {
    match session.stat(path.as_str()).await?.kind {
        FileKind::Directory => Ok(()),
        _ => Err(Error::Invalid(format!("{} is not a folder", path.as_str()))),
    }
}

impl Workbench {
    pub(super) fn instructions(&self, tools: &[Tool]) -> String {
        let (device, own) = (self.session.device().descriptor(), self.session.descriptor());
        let system = device.system_info.as_ref().map(|system| {
            let name = system.os_version.clone().unwrap_or_else(|| system.os.to_string());
            format!(
                "{name} on {}",
                system.architecture.as_deref().unwrap_or("an unknown processor")
            )
        });
        let has_bash = self.survey.has_program("bash");
        let shell = own.shell_profiles.first().map(|shell| {
            format!(
                "{}{}",
                shell.display_name,
                if has_bash { "" } else { ". There is no bash here, so write POSIX sh" }
            )
        });
        let sandbox = match &own.boundary.sandbox {
            Sandbox::Restricted { grants, .. } => {
                let grants: Vec<_> = grants
                    .iter()
                    .map(|grant| format!("`{}` ({})", grant.path, grant.access))
                    .collect();
                Some(format!("beside the system's programs, only {}", grants.join(", ")))
            }
            _ => None,
        };
        let limits = format!(
            "{}{} commands at once, {} bytes of output kept for each",
            // A terabyte or more means that only the disk is a limit.
            Some(own.limits.max_file_bytes)
                .filter(|&most| most < 1 << 40)
                .map(|most| format!("files of {most} bytes, "))
                .unwrap_or_default(),
            own.limits.max_processes,
            own.limits.max_output_bytes_per_stream
        );
        let network = match own.boundary.egress {
            EgressMode::Deny => Some("none"),
            EgressMode::Controlled => Some(
                "TCP through a gateway, which may block a host; `localhost` is this place's own",
            ),
            _ => None,
        };
        let facts = [
            ("System", system),
            ("User", own.boundary.identity.as_ref().map(|user| format!("uid {}", user.uid))),
            ("Working directory", Some(format!("`{}`", self.directory.as_str()))),
            ("Shell", shell),
            (
                "Common programs found",
                Some(self.survey.programs.replace(' ', ", ")).filter(|found| !found.is_empty()),
            ),
            ("Sandbox", sandbox),
            ("Network", network.map(Into::into)),
            (
                "Default timeout",
                self.session.default_timeout().map(|timeout| format!("{timeout:?}")),
            ),
            ("Limits", Some(limits)),
        ];
        let mut text = "## Environment\n\nAll tools act in this one place. Relative paths start at its working directory.\n\n".to_owned();
        text.extend(
            facts.into_iter().filter_map(|(label, fact)| Some(format!("- {label}: {}\n", fact?))),
        );
        #[cfg(feature = "runtimes")]
        if tools.contains(&Tool::Execute) {
            text += &self.runtime_docs();
        }
        text.push_str("\n## Tools\n\n");
        text.extend(
            tools.iter().map(|tool| format!("- `{}`: {}\n", tool.name(), tool.description())),
        );
        text
    }
}
