//! The lists of globs that watches and archives take.

use eip_spec::{Error, ErrorType};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::base::Outcome;

const MAX_GLOB_BYTES: usize = 1024;

pub(super) fn filter(field: &str, globs: &[String]) -> Outcome<GlobSet> {
    let refuse = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorType::InvalidParams, format!("{field}: {cause}"))
            .with_field(field)
            .with_detail("invalid_glob")
    };
    let mut set = GlobSetBuilder::new();
    for glob in globs {
        if glob.len() > MAX_GLOB_BYTES || glob.matches('{').count() > 16 {
            return Err(refuse(&"a glob may have 1024 bytes, and 16 pairs of braces"));
        }
        let glob = glob.trim_end_matches('/');
        let whole = if glob.contains('/') {
            glob.trim_start_matches('/').into()
        } else {
            format!("**/{glob}")
        };
        set.add(
            GlobBuilder::new(&whole)
                .literal_separator(true)
                .build()
                .map_err(|cause| refuse(cause.kind()))?,
        );
    }
    set.build().map_err(|cause| refuse(cause.kind()))
}
