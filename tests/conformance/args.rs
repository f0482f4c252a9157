//! The command line.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::num::NonZero;
use std::path::PathBuf;

use crate::profile::Profile;
use crate::wire::Carrier;

/// Check an EIP 0.3 daemon or client against the specification.
///
/// Exits with 0 if every "must" that was checked holds, 1 if one does not or nothing could be checked,
/// and 2 if the program cannot be tested.
#[derive(Debug, clap::Parser)]
#[command(name = "eip-conformance", version)]
#[command(group = clap::ArgGroup::new("target").args(["daemon", "url", "listen", "client"]))]
#[command(group = clap::ArgGroup::new("task").args(["daemon", "url", "listen", "client", "list"]).required(true).multiple(true))]
pub(crate) struct Args {
    /// Launch this program for each case, on all three carriers; repeat it to compare several
    #[arg(long, value_name = "PATH")]
    pub(crate) daemon: Vec<PathBuf>,
    /// Test the daemon that listens at this http(s):// URL
    #[arg(long, requires = "token_file")]
    pub(crate) url: Option<String>,
    /// Test the daemon that dials ws://ADDR
    #[arg(long, value_name = "ADDR", requires = "token_file")]
    pub(crate) listen: Option<SocketAddr>,
    /// Play the daemon for this program, which takes its tasks on stdin; repeat it to compare several
    #[arg(long, value_name = "PATH", conflicts_with_all = ["require", "random"])]
    pub(crate) client: Vec<PathBuf>,
    /// The token for --url or --listen
    #[arg(long, value_name = "FILE", conflicts_with_all = ["daemon", "client"])]
    pub(crate) token_file: Option<PathBuf>,
    /// PEM certificates to trust for https://, beside the system's
    #[arg(long, value_name = "FILE", requires = "url")]
    pub(crate) ca_file: Option<PathBuf>,
    /// Where on a running daemon's machine to make the scratch folder
    #[arg(long, value_name = "DIR", default_value = "/tmp")]
    pub(crate) scratch: eip_spec::DevicePath,
    /// With --daemon or --client, only these carriers
    #[arg(long, conflicts_with_all = ["url", "listen"], value_delimiter = ',', ignore_case = true)]
    pub(crate) carrier: Vec<Carrier>,
    /// Only these rules (LED-2), groups (LED), profiles (files), or cases whose names hold these words; a level (must) narrows those
    pub(crate) filters: Vec<String>,
    /// Leave out what this filter matches
    #[arg(long, value_name = "FILTER")]
    pub(crate) exclude: Vec<String>,
    /// Fail unless this profile is met, with none of its cases skipped for a lack
    #[arg(long, value_name = "PROFILE", value_delimiter = ',', ignore_case = true)]
    pub(crate) require: Vec<Profile>,
    /// Known failures, a rule or a case on each line; one that now passes fails the run
    #[arg(long, value_name = "FILE")]
    pub(crate) expect_failures: Option<PathBuf>,
    /// In place of the cases, run this many random sequences of calls against a model
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["filters", "exclude", "require", "expect_failures", "list"])]
    pub(crate) random: Option<NonZero<u32>>,
    /// The seed of the first sequence
    #[arg(long, default_value_t = 1, requires = "random")]
    pub(crate) seed: u32,
    /// Show the cases, and run none
    #[arg(long)]
    pub(crate) list: bool,
    /// Fail for a "should" or an extension too
    #[arg(long)]
    pub(crate) strict: bool,
    /// Also run the cases that wait half a minute
    #[arg(long)]
    pub(crate) slow: bool,
    /// Print one JSON object for each case, and the summary on stderr
    #[arg(long)]
    pub(crate) json: bool,
    /// Also write a JUnit report
    #[arg(long, value_name = "FILE")]
    pub(crate) junit: Option<PathBuf>,
    /// Also write one page, rule by rule
    #[arg(long, value_name = "FILE")]
    pub(crate) html: Option<PathBuf>,
    /// Where to save each failure's whole exchange [default: a new temporary folder]
    #[arg(long, value_name = "DIR")]
    pub(crate) exchanges: Option<PathBuf>,
    /// How long to wait for an answer
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) timeout: u16,
    /// How many cases run at once [default: 4, or 1 for a daemon that is running]
    #[arg(long, value_name = "N", conflicts_with = "listen")]
    pub(crate) jobs: Option<NonZero<usize>>,
    /// Arguments for the program of --daemon or --client
    #[arg(last = true, value_name = "ARGUMENTS", conflicts_with_all = ["url", "listen"])]
    pub(crate) arguments: Vec<OsString>,
}

impl Args {
    pub(crate) fn carriers(&self) -> impl Iterator<Item = Carrier> {
        Carrier::ALL.into_iter().filter(|it| self.carrier.is_empty() || self.carrier.contains(it))
    }

    /// For a program that could not be reached on one carrier.
    pub(crate) fn with_carrier_hint(&self, why: String) -> String {
        match self.carrier.is_empty() {
            true => format!("{why}; if it has only some carriers, name them with --carrier"),
            false => why,
        }
    }

    /// A program with its arguments. It starts in another folder, so a file among them gets its whole path.
    pub(crate) fn command_line(&self, program: &std::path::Path) -> Vec<OsString> {
        let anchored = |word: &std::path::Path| match std::path::absolute(word) {
            Ok(path) if word.is_file() => path.into_os_string(),
            _ => word.into(),
        };
        [program]
            .into_iter()
            .chain(self.arguments.iter().map(AsRef::as_ref))
            .map(anchored)
            .collect()
    }
}
