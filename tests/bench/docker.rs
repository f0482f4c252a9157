//! The Docker provider, beside the `docker` command. The guest gets the `envd` of this build.

use std::process::Command;

use eip_providers::{Catalog, Entered, Environment, Options, Spec};
use tokio::runtime::Runtime;

use crate::carriers::{download_big, runtime};
use crate::fixture::{Fixture, output};
use crate::{Job, repeated, timed};

pub(crate) const JOBS: &[Job] = &[
    Job::new("Docker: create, and the first command", |fixture, _| {
        Managed::new(fixture).entry_and_command()
    })
    .floor(|fixture| timed(|| Bare::start(fixture).execute()))
    .ours(),
    Job::new("Docker: enter again, and a command", |fixture, _| {
        let managed = Managed::new(fixture);
        repeated(5, || managed.entry_and_command())
    })
    .floor(exec_floor)
    .ours(),
    Job::new("Docker: each further command", |fixture, _| {
        let managed = Managed::new(fixture);
        let entered = managed.enter();
        repeated(100, || managed.run_true(&entered))
    })
    .floor(exec_floor)
    .ours(),
    Job::new("Docker: copy 96 MiB in", |fixture, _| {
        let (managed, bytes) = (Managed::new(fixture), fixture.big().1);
        let entered = managed.enter();
        timed(|| managed.runtime.block_on(entered.session().write("big", bytes)).unwrap())
    })
    .floor(|fixture| {
        let bare = Bare::start(fixture);
        timed(|| bare.copy_in(fixture))
    })
    .ours(),
    Job::new("Docker: copy 96 MiB out", |fixture, _| {
        let managed = Managed::new(fixture);
        let entered = managed.enter();
        managed.runtime.block_on(entered.session().write("big", fixture.big().1)).unwrap();
        timed(|| managed.runtime.block_on(download_big(entered.session(), "big")))
    })
    .floor(|fixture| {
        let bare = Bare::start(fixture);
        bare.copy_in(fixture);
        timed(|| {
            assert!(
                Command::new("docker")
                    .args(["cp", &format!("{}:/big", bare.0), "-"])
                    .stdout(std::process::Stdio::null())
                    .status()
                    .unwrap()
                    .success()
            )
        })
    })
    .ours(),
];

pub(crate) const PYTHON_JOBS: &[Job] = &[
    Job::new("Python: a command in Docker", |fixture, _| in_python(fixture, "command"))
        .floor(exec_floor)
        .ours(),
    Job::new("Python: the same, beside Rust", |fixture, _| in_python(fixture, "command"))
        .floor(|fixture| {
            let managed = Managed::new(fixture);
            let entered = managed.enter();
            let mut command = entered.session().command("true");
            command.keep_descendants();
            let run = || managed.runtime.block_on(command.output()).unwrap();
            repeated(1000, || assert!(run().status.success()))
        })
        .ours(),
    Job::new("Python: 1,000 commands through 50 cuts", |fixture, _| in_python(fixture, "cuts"))
        .ours(),
];

fn in_python(fixture: &Fixture, job: &str) -> f64 {
    let mut python = Command::new(fixture.python.as_ref().unwrap());
    let said = output(python.args(["-c", include_str!("jobs.py"), job]).args(&fixture.image));
    said.trim().parse().unwrap()
}

struct Managed {
    runtime: Runtime,
    spec: Spec,
    options: Options,
}

impl Managed {
    fn new(fixture: &Fixture) -> Self {
        let spec = Spec::new(
            "docker",
            serde_json::json!({ "image": fixture.image, "max_file_bytes": 1 << 30 }),
        )
        .unwrap();
        Self {
            runtime: runtime(),
            spec,
            options: Options::new(format!("eip-bench-{}", std::process::id())),
        }
    }

    fn environment(&self) -> Environment {
        Catalog::builtin().environment(&self.spec, self.options.clone()).unwrap()
    }

    fn enter(&self) -> Entered {
        self.runtime.block_on(self.environment().enter()).unwrap()
    }

    fn run_true(&self, entered: &Entered) {
        assert!(
            self.runtime.block_on(entered.session().command("true").status()).unwrap().success()
        );
    }

    fn entry_and_command(&self) -> f64 {
        timed(|| {
            let entered = self.enter();
            self.run_true(&entered);
            self.runtime.block_on(entered.close()).unwrap();
        })
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        _ = self.runtime.block_on(self.environment().destroy());
    }
}

/// A container by its id.
pub(crate) struct Bare(pub(crate) String);

impl Bare {
    pub(crate) fn start(fixture: &Fixture) -> Self {
        Self(
            output(
                Command::new("docker")
                    .args(["run", "-d"])
                    .args(&fixture.image)
                    .args(["sleep", "600"]),
            )
            .trim()
            .into(),
        )
    }

    fn execute(self) -> Self {
        output(Command::new("docker").args(["exec", &self.0, "true"]));
        self
    }

    fn copy_in(&self, fixture: &Fixture) {
        output(
            Command::new("docker").arg("cp").arg(fixture.big().0).arg(format!("{}:/big", self.0)),
        );
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        _ = Command::new("docker").args(["rm", "-f", &self.0]).output();
    }
}

pub(crate) fn exec_floor(fixture: &Fixture) -> f64 {
    let bare = Bare::start(fixture);
    repeated(5, || output(Command::new("docker").args(["exec", &bare.0, "true"])))
}
