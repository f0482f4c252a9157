//! The real daemon under the conformance cases, under load, and through faults.

mod boundary;
mod commands;
mod conformance;
mod cuts;
mod desktop;
mod dialects;
mod example;
mod hub;
mod kills;
mod load;
mod nginx;
mod planted;
mod resident;
mod rig;
mod saving;
mod secrets;
mod shortages;
mod users;
mod verdicts;

use libtest_mimic::{Arguments, Trial};

#[derive(Default)]
struct Suite(Vec<Trial>);

impl Suite {
    fn add(
        &mut self,
        name: impl std::fmt::Display,
        can_run: bool,
        case: impl AsyncFnOnce() + Send + 'static,
    ) {
        let trial = Trial::test(name.to_string().replace("faults::", ""), move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            Ok(runtime.block_on(async { tokio::time::timeout(rig::PATIENCE * 4, case()).await })?)
        });
        self.0
            .push(trial.with_ignored_flag(!can_run && std::env::var_os("EIP_TEST_ALL").is_none()));
    }
}

macro_rules! cases {
    ($suite:expr => $($case:ident),+ $(,)?) => {
        $($suite.add(concat!(module_path!(), "::", stringify!($case)), true, $case);)+
    };
}
pub(crate) use cases;

fn main() -> std::process::ExitCode {
    if let Ok(fault) = std::env::var(planted::VARIABLE) {
        return planted::act_as_daemon(&fault);
    }
    let mut suite = Suite::default();
    for add in [
        conformance::add,
        verdicts::add,
        example::add,
        boundary::add,
        desktop::add,
        dialects::add,
        planted::add,
        load::add,
        commands::add,
        cuts::add,
        nginx::add,
        hub::add,
        kills::add,
        saving::add,
        shortages::add,
        resident::add,
        secrets::add,
        users::add,
    ] {
        add(&mut suite);
    }
    libtest_mimic::run(&Arguments::from_args(), suite.0).exit_code()
}
