//! The command line.

use std::net::SocketAddr;
use std::num::NonZero;
use std::path::PathBuf;

use crate::wire::Carrier;

/// Check an EIP 0.3 daemon against the specification.
///
/// Exits with 0 if every "must" holds, 1 if one does not, and 2 if the daemon cannot be tested.
#[derive(Debug, clap::Parser)]
#[command(name = "eip-conformance", version)]
#[command(group = clap::ArgGroup::new("target").args(["daemon", "url", "listen"]))]
#[command(group = clap::ArgGroup::new("task").args(["daemon", "url", "listen", "list"]).required(true).multiple(true))]
pub(crate) struct Args {
    /// Launch this program for each case, on all three carriers
    #[arg(long, value_name = "PATH")]
    pub(crate) daemon: Option<PathBuf>,
    /// Test the daemon that listens at this http(s):// URL
    #[arg(long, requires = "token_file")]
    pub(crate) url: Option<String>,
    /// Test the daemon that dials ws://ADDR
    #[arg(long, value_name = "ADDR", requires = "token_file")]
    pub(crate) listen: Option<SocketAddr>,
    /// The token for --url or --listen
    #[arg(long, value_name = "FILE", conflicts_with = "daemon")]
    pub(crate) token_file: Option<PathBuf>,
    /// PEM certificates to trust for https://, beside the system's
    #[arg(long, value_name = "FILE", requires = "url")]
    pub(crate) ca_file: Option<PathBuf>,
    /// Where on a running daemon's machine to make the scratch folder
    #[arg(long, value_name = "DIR", default_value = "/tmp")]
    pub(crate) scratch: eip_spec::DevicePath,
    /// With --daemon, only these carriers
    #[arg(long, requires = "daemon", value_delimiter = ',')]
    pub(crate) carrier: Vec<Carrier>,
    /// Only these rules (LED-2), groups (LED), levels (must), or cases whose names hold these words
    pub(crate) filters: Vec<String>,
    /// Show the cases, and run none
    #[arg(long)]
    pub(crate) list: bool,
    /// Fail for a "should" or an extension too
    #[arg(long)]
    pub(crate) strict: bool,
    /// Also run the cases that wait half a minute
    #[arg(long)]
    pub(crate) slow: bool,
    /// Print one JSON object for each case
    #[arg(long)]
    pub(crate) json: bool,
    /// Also write a JUnit report
    #[arg(long, value_name = "FILE")]
    pub(crate) junit: Option<PathBuf>,
    /// How long to wait for an answer
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) timeout: u16,
    /// With --daemon, how many cases run at once
    #[arg(long, value_name = "N", default_value = "4")]
    pub(crate) jobs: NonZero<usize>,
}
