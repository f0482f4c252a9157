//! The `limits` of a config file.

use std::collections::BTreeMap;

use eip_settings::unknown;

use crate::Error;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const MINUTE: u64 = 60_000;
const HOUR: u64 = 60 * MINUTE;

macro_rules! limits {
    ($(#[doc = $about:literal] $key:ident = $default:expr,)*) => {
        #[derive(Clone, Debug)]
        pub(crate) struct Limits {
            $(#[doc = $about] pub(crate) $key: u64,)*
            /// A preview size that was asked for also bounds pages, and may lift the reply ceiling.
            pub(crate) preview_is_set: bool,
        }

        const DEFAULTS: &[(&str, u64)] = &[$((stringify!($key), $default),)*];

        impl Limits {
            /// Each key, with its default and what it bounds.
            #[cfg(test)]
            pub(crate) const ROWS: &[(&str, u64, &str)] = &[$((stringify!($key), $default, $about),)*];

            fn from_values(values: &BTreeMap<&str, u64>, preview_is_set: bool) -> Self {
                Self { $($key: values[stringify!($key)],)* preview_is_set }
            }
        }
    };
}

limits! {
    /// One request
    max_request_bytes = 16 * MIB,
    /// One reply
    max_response_bytes = 16 * MIB,
    /// One frame of a transfer
    max_transfer_frame_bytes = MIB,
    /// Open Sessions; as many more may be parked
    max_sessions = 128,
    /// A Session's calls in flight
    max_concurrent_operations = 128,
    /// The same, for all Sessions together
    max_device_concurrent_operations = 256,
    /// A Session's running commands
    max_processes = 128,
    /// The same, for all Sessions together
    max_device_processes = 512,
    /// A Session's commands, with the finished ones
    max_process_records = 1024,
    /// The same, for all Sessions together
    max_device_process_records = 4096,
    /// The mutations that a Session remembers
    max_operation_records = 16_384,
    /// The same, for all Sessions together
    max_device_operation_records = 65_536,
    /// A Session's stored output
    max_spool_bytes = GIB,
    /// The same, for all Sessions together
    max_device_spool_bytes = 4 * GIB,
    /// A Session's streams of output, two for each command
    max_spool_objects = 16_384,
    /// The same, for all Sessions together
    max_device_spool_objects = 65_536,
    /// A Session's transfers under way
    max_concurrent_file_transfers = 64,
    /// The same, for all Sessions together
    max_device_file_transfers = 128,
    /// A Session's transfers, with the finished ones
    max_file_transfer_records = 512,
    /// The same, for all Sessions together
    max_device_file_transfer_records = 2048,
    /// What a Session has staged and not yet published; also one download or archive
    max_staged_file_bytes = 8 * GIB,
    /// The same, for all Sessions together
    max_device_staged_file_bytes = 32 * GIB,
    /// The files that a Session has staged
    max_staged_file_objects = 512,
    /// The same, for all Sessions together
    max_device_staged_file_objects = 2048,
    /// A Session's tunnels
    max_tunnels = 1024,
    /// The same, for all Sessions together
    max_device_tunnels = 4096,
    /// A Session's terminals
    max_terminals = 16,
    /// The same, for all Sessions together
    max_device_terminals = 64,
    /// A Session's lasting shells
    max_shells = 16,
    /// The same, for all Sessions together
    max_device_shells = 128,
    /// A Session's watches, each with its latest 16,384 changes
    max_watches = 8,
    /// The same, for all Sessions together
    max_device_watches = 32,
    /// The checkpoints of one folder
    max_checkpoint_bytes = 10 * GIB,
    /// A file that is written
    max_file_bytes = 8 * GIB,
    /// One stream of output; past it, eip and the tools drop the oldest part, and a standard method ends the command
    max_output_bytes_per_stream = 256 * MIB,
    /// The start of a stream that comes with a result
    max_output_preview_bytes = 16 * KIB,
    /// One call, and one command
    max_operation_duration_ms = 24 * HOUR,
    /// How long an unused record of a mutation or of a finished command is kept
    operation_record_ttl_ms = 24 * HOUR,
    /// How long an unused record of a transfer is kept
    file_transfer_record_ttl_ms = 24 * HOUR,
    /// How long a transfer may make no progress
    file_transfer_idle_ttl_ms = 10 * MINUTE,
    /// One transfer
    max_file_transfer_duration_ms = 2 * HOUR,
}

/// `(inner, times, outer)`: `outer` must hold `times` of `inner`. Inner limits come first.
const NESTING: &[(&str, u64, &str)] = &[
    ("max_output_preview_bytes", 1, "max_output_bytes_per_stream"),
    ("max_output_bytes_per_stream", 2, "max_spool_bytes"),
    ("max_spool_bytes", 1, "max_device_spool_bytes"),
    ("max_spool_objects", 1, "max_device_spool_objects"),
    ("max_concurrent_operations", 1, "max_device_concurrent_operations"),
    ("max_operation_records", 1, "max_device_operation_records"),
    ("max_processes", 1, "max_device_processes"),
    ("max_processes", 1, "max_process_records"),
    ("max_process_records", 1, "max_device_process_records"),
    ("max_concurrent_file_transfers", 1, "max_device_file_transfers"),
    ("max_concurrent_file_transfers", 1, "max_file_transfer_records"),
    ("max_file_transfer_records", 1, "max_device_file_transfer_records"),
    ("max_tunnels", 1, "max_device_tunnels"),
    ("max_terminals", 1, "max_device_terminals"),
    ("max_shells", 1, "max_device_shells"),
    ("max_watches", 1, "max_device_watches"),
    ("max_staged_file_bytes", 1, "max_device_staged_file_bytes"),
    ("max_staged_file_objects", 1, "max_device_staged_file_objects"),
];

impl Limits {
    /// Completes the limits that are set. One that is not set moves to fit those that are.
    pub(crate) fn resolve(given: &BTreeMap<String, Option<u64>>) -> Result<Self, Error> {
        let mut values: BTreeMap<&str, u64> = DEFAULTS.iter().copied().collect();
        for (key, &value) in given {
            let refuse = |cause| Error::in_setting(format_args!("limits.{key}"), cause);
            let Some(slot) = values.get_mut(key.as_str()) else {
                return Err(refuse(unknown(key, DEFAULTS.iter().map(|&(key, _)| key))));
            };
            // The protocol's smallest frame: a header, an id and a handle.
            let least = if key == "max_transfer_frame_bytes" { 26 } else { 1 };
            *slot = value.unwrap_or(*slot);
            if *slot < least {
                return Err(refuse(format!("must be at least {least}")));
            }
        }
        let is_set = |key: &str| given.get(key).is_some_and(Option::is_some);
        for &(inner, times, outer) in NESTING.iter().rev().filter(|(inner, ..)| !is_set(inner)) {
            values.insert(inner, values[inner].min(values[outer] / times).max(1));
        }
        for &(inner, times, outer) in NESTING {
            let needed = values[inner].saturating_mul(times);
            if values[outer] < needed && is_set(outer) {
                let cause = format!("must be at least {needed}, to fit `{inner}`");
                return Err(Error::in_setting(format_args!("limits.{outer}"), cause));
            }
            values.insert(outer, values[outer].max(needed));
        }
        let mut limits = Self::from_values(&values, is_set("max_output_preview_bytes"));
        limits.max_output_preview_bytes = crate::base::page::preview_that_fits(&limits);
        Ok(limits)
    }

    pub(crate) fn advertised(&self) -> eip_spec::types::Limits {
        eip_spec::types::Limits {
            max_request_bytes: self.max_request_bytes,
            max_response_bytes: self.max_response_bytes,
            max_concurrent_operations: self.max_concurrent_operations,
            max_processes: self.max_processes,
            max_operation_duration_ms: self.max_operation_duration_ms,
            max_output_preview_bytes: self.max_output_preview_bytes,
            max_output_bytes_per_stream: self.max_output_bytes_per_stream,
            max_transfer_frame_bytes: self.max_transfer_frame_bytes,
            max_concurrent_file_transfers: self.max_concurrent_file_transfers,
            max_file_transfer_bytes: self.max_staged_file_bytes,
            max_file_bytes: self.max_file_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(given: &[(&str, u64)]) -> Result<Limits, Error> {
        Limits::resolve(&given.iter().map(|&(key, value)| (key.into(), Some(value))).collect())
    }

    #[test]
    fn unset_limits_move_both_ways() {
        let raised = resolve(&[("max_output_bytes_per_stream", 8 * GIB)]).unwrap();
        assert_eq!((raised.max_spool_bytes, raised.max_device_spool_bytes), (16 * GIB, 16 * GIB));
        let lowered = resolve(&[("max_device_spool_bytes", 100)]).unwrap();
        assert_eq!((lowered.max_spool_bytes, lowered.max_output_preview_bytes), (100, 50));
    }

    #[test]
    fn only_set_limits_clash() {
        for &(key, _) in DEFAULTS {
            for value in [26, u64::MAX] {
                resolve(&[(key, value)]).unwrap();
            }
        }
        let clash = resolve(&[("max_processes", 9), ("max_device_processes", 8)]).unwrap_err();
        assert_eq!(
            clash.to_string(),
            "setting `limits.max_device_processes`: must be at least 9, to fit `max_processes`"
        );
    }
}
