//! A container that ends under a command.

use super::engine;
use crate::command_line::{fails, ok};
use crate::rig::*;
use crate::{Suite, cases};

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Docker] => a_command_that_is_cut_short_names_the_ttl, a_command_that_is_cut_short_names_the_removal);
}

async fn a_command_that_is_cut_short_names_the_ttl(rig: &mut Rig) {
    ok(rig, &format!("eip env create $N-a --image {} --ttl 15s", engine::image())).await;
    fails(rig, "eip --on $N-a run -- sleep 600", "stopped at its ttl of 15s").await;
}

async fn a_command_that_is_cut_short_names_the_removal(rig: &mut Rig) {
    ok(rig, &format!("eip env create $N-a --image {} --label test=$N", engine::image())).await;
    let script =
        "eip --on $N-a run -c 'echo; sleep 600' | { read; eip env prune --label test=$N --yes; }";
    fails(rig, script, "has been removed, as by `eip env prune`").await;
}
