//! What goes beyond EIP 0.3. Unlike the standard messages, these results may gain fields.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

objects! {
    /// Names the daemon, its extension methods and what it promises beyond EIP 0.3.
    struct XDescribe {}
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct XDescribeResult {
    pub name: String,
    pub version: String,
    /// The `x.` methods that this daemon answers.
    pub methods: Vec<String>,
    /// A Session remembers this many ids of collected records, and refuses to run them again.
    pub remembered_operation_ids: u64,
}
