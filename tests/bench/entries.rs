//! What it costs to get in: `eip run -- true`, beside the usual way to run `true` there.

use std::path::Path;
use std::process::Command;

use crate::docker::{Bare, exec_floor};
use crate::far::Remote;
use crate::fixture::{Fixture, output};
use crate::{Job, repeated};

pub(crate) const SSH_JOBS: &[Job] =
    &[Job::new("entry: by ssh, after the first", |fixture, daemon| {
        let remote = Remote::by_ssh(fixture, None);
        repeated(10, || output(remote.eip(fixture, daemon).args(["run", "--", "true"])))
    })
    .floor(|fixture| {
        let remote = Remote::by_ssh(fixture, None);
        repeated(10, || output(Command::new(fixture.sshd().client()).args([&remote.url, "true"])))
    })
    .at_most(0.25, "ssh")
    .ours()];

pub(crate) const DOCKER_JOBS: &[Job] = &[
    Job::new("entry: `container:NAME`", |fixture, daemon| {
        let bare = Bare::start(fixture);
        run_true(fixture, daemon, &format!("container:{}", bare.0))
    })
    .floor(exec_floor)
    .at_most(0.8, "docker exec")
    .ours(),
    Job::new("entry: a named container that runs", |fixture, daemon| {
        let name = format!("bench-{}", std::process::id());
        output(fixture.eip(daemon).args(["env", "create", &name, "--image"]).args(&fixture.image));
        let took = run_true(fixture, daemon, &name);
        output(fixture.eip(daemon).args(["env", "destroy", "-y", &name]));
        took
    })
    .floor(exec_floor)
    .at_most(0.8, "docker exec")
    .ours(),
    Job::new("entry: `docker:IMAGE`", |fixture, daemon| {
        run_true(fixture, daemon, &format!("docker:{}", fixture.image.as_ref().unwrap()))
    })
    .floor(|fixture| {
        repeated(5, || {
            output(Command::new("docker").args(["run", "--rm"]).args(&fixture.image).arg("true"))
        })
    })
    .at_most(1.1, "docker run --rm")
    .ours(),
];

fn run_true(fixture: &Fixture, daemon: &Path, target: &str) -> f64 {
    repeated(5, || output(fixture.eip(daemon).args(["--on", target, "run", "--", "true"])))
}
