//! One behaviour suite on every provider, and then what is particular to each.
//!
//! A case that needs something this machine lacks is shown as ignored. With `EIP_TEST_ALL` set it
//! runs, and fails. The cases on the real E2B run only when `E2B_API_KEY` is set, and those on
//! Kubernetes only under `tests/cluster`.

mod behaviour;
mod busy_cluster;
mod command_line;
mod contract;
mod docker;
mod e2b;
mod fleet;
mod kubernetes;
mod local;
mod manual;
mod modules;
mod named;
mod openenv;
mod origin;
mod rig;
mod space;
mod ssh;
mod stand_in;
mod trust;

use libtest_mimic::{Arguments, Trial};

use self::rig::{Kind, Rig};

#[derive(Default)]
struct Suite(Vec<Trial>);

impl Suite {
    fn add(
        &mut self,
        name: &str,
        kind: Kind,
        can_run: bool,
        case: impl AsyncFnOnce(&mut Rig) + Send + 'static,
    ) {
        let trial = Trial::test(format!("{kind:?}::{name}").to_lowercase(), move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(Rig::run(kind, case));
            Ok(())
        });
        let is_demanded = !matches!(kind, Kind::RealE2b | Kind::Kubernetes)
            && std::env::var_os("EIP_TEST_ALL").is_some();
        self.0.push(trial.with_ignored_flag(!(can_run && kind.is_available() || is_demanded)));
    }
}

/// Adds each case once for each kind of place.
macro_rules! cases {
    ($suite:expr, $kinds:expr => $($case:ident),+ $(,)?) => {
        for kind in $kinds {
            $($suite.add(stringify!($case), kind, true, $case);)+
        }
    };
}
pub(crate) use cases;

fn main() -> std::process::ExitCode {
    let mut suite = Suite::default();
    for add in [
        behaviour::add,
        contract::add,
        local::add,
        docker::add,
        e2b::add,
        command_line::add,
        fleet::add,
        named::add,
        openenv::add,
        origin::add,
        trust::add,
        manual::add,
        modules::add,
        ssh::add,
        space::add,
        kubernetes::add,
        busy_cluster::add,
    ] {
        add(&mut suite);
    }
    let conclusion = libtest_mimic::run(&Arguments::from_args(), suite.0);
    docker::engine::remove_image();
    conclusion.exit_code()
}
