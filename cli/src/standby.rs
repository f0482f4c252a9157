//! `eip stand-by`: the process that one call leaves for the next, with a way into a container.

use anyhow::Result;

/// It must come before this process opens anything.
pub(crate) fn leave_caller() -> Result<()> {
    rustix::process::setsid()?;
    // The caller may have passed on a lock, or a pipe whose end somebody waits for.
    let open = std::fs::read_dir("/dev/fd")?.flatten();
    let open: Vec<i32> = open.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        // The listing's own is closed already.
        _ = nix::unistd::close(descriptor);
    }
    Ok(())
}
