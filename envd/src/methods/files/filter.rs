//! The lists of globs that watches and archives take.

use eip_spec::{Error, ErrorType};
use globset::GlobSet;

use crate::base::Outcome;

pub(super) fn filter(field: &str, globs: &[String]) -> Outcome<GlobSet> {
    eip_walk::globs(globs).map_err(|cause| {
        Error::new(ErrorType::InvalidParams, format!("{field}: {cause}"))
            .with_field(field)
            .with_detail("invalid_glob")
    })
}
