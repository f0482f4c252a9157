//! Loopback servers in the place of services that tests cannot reach.

pub(crate) mod busy_cluster;
pub(crate) mod e2b;
mod e2b_guest;
pub(crate) mod registry;
pub(crate) mod space;
