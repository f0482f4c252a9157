//! The programs that the cases' scripts use. If the guest lacks one, that is not the daemon's fault.

use crate::exchange;
use crate::host::Host;
use crate::verdict::{Check, Stop};

const TOOLS: &str = "awk cat chmod cmp cut dd env grep head ln ls mkdir mkfifo mv printf rm sed setsid sleep sort stty tee touch tr true wc yes";

#[derive(Default)]
pub(crate) struct Guest {
    missing: Vec<String>,
}

impl Guest {
    /// A daemon that cannot run the script is left for the cases to find out.
    pub(crate) fn survey(host: &mut Host) -> Self {
        let script =
            format!("for tool in {TOOLS}; do command -v $tool > /dev/null || echo $tool; done");
        let missing = host.sh(&script).unwrap_or_default();
        let is_tool = |word: &&str| TOOLS.split(' ').any(|tool| tool == *word);
        Self { missing: missing.lines().filter(is_tool).map(Into::into).collect() }
    }

    /// Turns the failure of a case that has used a missing program into a skip.
    pub(crate) fn excuse(&self, result: Check) -> Check {
        let Err(Stop::Fail { .. }) = result else { return result };
        let commands = exchange::commands();
        let mut words =
            commands.split(|it: char| !it.is_ascii_alphanumeric() && !"-_.".contains(it));
        match words.find(|word| self.missing.iter().any(|tool| tool == word)) {
            Some(tool) => Err(Stop::Unable(format!(
                "the guest has no `{tool}`, which the case's script needs"
            ))),
            None => result,
        }
    }
}
