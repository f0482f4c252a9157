//! The kernel's counts of connections that could not be made.

/// Those of this network namespace. Where `/proc` does not tell, they stay at 0.
#[derive(Debug)]
pub(crate) struct Failures {
    pub(crate) refused: u64,
    pub(crate) unroutable: u64,
}

impl Failures {
    pub(crate) fn so_far() -> Self {
        let table = std::fs::read_to_string("/proc/net/snmp").unwrap_or_default();
        // Each protocol has a line of names, and then one of numbers.
        let count = |protocol: &str, name: &str| {
            let mut lines = table.lines().filter(|line| line.starts_with(protocol));
            let at = lines.next()?.split(' ').position(|word| word == name)?;
            lines.next()?.split(' ').nth(at)?.parse().ok()
        };
        Self {
            refused: count("Tcp:", "AttemptFails").unwrap_or(0),
            unroutable: count("Ip:", "OutNoRoutes").unwrap_or(0),
        }
    }
}
