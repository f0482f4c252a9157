//! What the Device is, and what it offers.

use eip_spec::types::*;
use eip_spec::{DevicePath, Error, ErrorType, Method, Needs, PROTOCOL_VERSION, Scope};

use super::Common;
use crate::base::Outcome;
use crate::sys;

impl Common {
    pub(crate) fn offers(&self, method: Method) -> bool {
        match method.needs() {
            Needs::Nothing => true,
            Needs::Catcher => cfg!(feature = "egress"),
            Needs::Egress => self.settings.boundary.egress == EgressMode::Controlled,
            Needs::Commands => self.settings.execution.is_some(),
            Needs::Desktop => self.settings.keys.computer_use,
            Needs::Discovery => self.settings.directory_discovery,
            Needs::Log => self.settings.log_file.is_some(),
            Needs::Monitoring => self.settings.monitoring.is_some(),
            Needs::Parking => !self.settings.ends_with_connection,
            Needs::Store => cfg!(feature = "checkpoints"),
            Needs::Users => self.settings.offers_users(),
            _ => false,
        }
    }

    /// It takes a user namespace for each such command, so it is not offered behind a boundary.
    pub(crate) fn limits_processes(&self) -> bool {
        self.settings.may_make_namespaces && sys::keeper::can_limit_processes()
    }

    fn advertised(&self) -> impl Iterator<Item = Method> {
        Method::ALL.iter().copied().filter(|&method| self.offers(method) && !method.is_extension())
    }

    pub(crate) fn session_methods(&self) -> impl Iterator<Item = &'static str> {
        self.advertised().filter(|method| method.scope() == Scope::Session).map(Method::name)
    }

    pub(crate) fn descriptor(&self) -> DeviceDescriptor {
        let settings = &self.settings;
        DeviceDescriptor {
            device_id: settings.device_id.clone(),
            generation: self.generation,
            path_style: PathStyle::Posix,
            default_working_directory: settings.working_directory.clone(),
            directory_discovery: settings.directory_discovery,
            limits: settings.limits.advertised(),
            lifecycle: settings.lifecycle.clone(),
            boundary: settings.boundary.clone(),
            display_name: settings.keys.name.clone(),
            description: settings.keys.description.clone(),
            available_methods: self.advertised().map(|method| method.name().into()).collect(),
            system_info: Some(sys::system_info().clone()),
        }
    }

    pub(crate) fn describe_session(&self, id: &str, directory: &DevicePath) -> SessionResult {
        SessionResult::new(self.session_descriptor(id, directory))
    }

    pub(crate) fn session_descriptor(&self, id: &str, directory: &DevicePath) -> SessionDescriptor {
        let settings = &self.settings;
        let runs = settings.execution.is_some();
        let profiles = settings.execution.iter().flat_map(|execution| &execution.profiles);
        SessionDescriptor {
            device_id: settings.device_id.clone(),
            generation: self.generation,
            session_id: id.into(),
            working_directory: directory.clone(),
            limits: settings.limits.advertised(),
            execution_features: ExecutionFeatures {
                process_count_limit: runs && self.limits_processes(),
                memory_bytes_limit: runs,
                cpu_time_limit: runs,
                signal_interrupt: runs,
                signal_terminate: runs,
            },
            lifecycle: settings.lifecycle.clone(),
            boundary: settings.boundary.clone(),
            available_methods: self.session_methods().map(String::from).collect(),
            shell_profiles: (profiles.map(|profile| ShellProfile {
                profile_id: profile.profile_id.clone(),
                display_name: profile.display_name.clone(),
                supports_login_mode: profile.allow_login_mode,
                max_script_bytes: profile.max_script_bytes,
            }))
            .collect(),
            egress: None,
        }
    }

    pub(crate) fn initialize(&self, params: &Initialize) -> Outcome<InitializeResult> {
        if !params.supported_protocol_versions.iter().any(|version| version == PROTOCOL_VERSION) {
            return Err(other_version("supported_protocol_versions"));
        }
        if let Some(id) = &params.expected_device_id {
            self.expect(id, self.generation)?;
        }
        Ok(InitializeResult {
            protocol_version: PROTOCOL_VERSION.into(),
            server: Software::new("a13n-envd".into(), env!("CARGO_PKG_VERSION").into()),
            descriptor: self.descriptor(),
        })
    }

    pub(crate) fn describe_extensions(&self) -> XDescribeResult {
        let extensions =
            Method::ALL.iter().filter(|&&method| method.is_extension() && self.offers(method));
        let caveat = (self.settings.execution.is_some() && !sys::keeper::has_subreapers()).then(|| {
            "this kernel has no subreapers, so a process that leaves its command's session, as `setsid` does, can outlive it".into()
        });
        XDescribeResult::new(
            env!("CARGO_PKG_NAME").into(),
            env!("CARGO_PKG_VERSION").into(),
            extensions.map(|method| method.name().into()).collect(),
            super::REMEMBERED_IDS as u64,
            caveat.into_iter().collect(),
        )
    }

    /// Refuses a caller who means another Device, or an earlier start of this one.
    pub(crate) fn expect(&self, device_id: &str, generation: u64) -> Outcome<()> {
        let refuse = |field, why: &str| {
            Err(Error::new(ErrorType::ProtocolIncompatible, why).with_field(field))
        };
        if device_id != self.settings.device_id {
            return refuse(
                "expected_device_id",
                &format!(
                    "this Device is `{}`, and not `{device_id:.256}`",
                    self.settings.device_id
                ),
            );
        }
        if generation != self.generation {
            return refuse("expected_generation", "the daemon has restarted since that generation");
        }
        Ok(())
    }
}

pub(crate) fn other_version(field: &str) -> Error {
    let why = format!(
        "this daemon speaks EIP {PROTOCOL_VERSION}; in Python, install a13n-envd-client 0.5 or later"
    );
    Error::new(ErrorType::ProtocolIncompatible, why).with_field(field)
}
