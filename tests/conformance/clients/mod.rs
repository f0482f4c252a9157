//! The cases for a client. Each gives a `program` tasks, against a `stage` that plays the daemon.

mod carriers;
mod program;
mod stage;

use std::path::Path;
use std::time::Duration;

use eip_spec::rules;
use serde_json::{Value, json};

pub(crate) use self::carriers::relay_if_asked;
use self::program::{Client, Setup};
use self::stage::{DOWNLOAD_BYTES, Fault};
use crate::args::Args;
use crate::case::{Case, Job};
use crate::choice::Choice;
use crate::host::noise;
use crate::verdict::{Check, skip_unless};
use crate::wire::Carrier;

type Run = fn(&Setup) -> Check;

macro_rules! rows {
    ($($rule:literal $run:ident,)*) => { &[$(($rule, stringify!($run), $run as Run),)*] };
}

const CASES: &[(&str, &str, Run)] = rows! {
    "CLI-1" a_sound_daemon_gets_sound_requests,
    "CLI-1" a_sound_daemon_gets_sound_transfers,
    "CLI-2" replies_may_come_in_any_order,
    "CLI-3" a_mutation_whose_reply_is_lost_is_not_repeated,
    "CLI-4" a_mutation_is_not_sent_to_a_new_generation,
    "CLI-4" a_mutation_is_not_sent_to_a_new_session,
    "CLI-5" a_wrong_digest_is_refused,
    "CLI-5" a_changed_byte_is_refused,
    "CLI-5" a_download_that_ends_early_is_refused,
    "CLI-6" an_upload_waits_for_credit,
    "CLI-7" a_lost_reply_is_asked_for_again,
};

pub(crate) fn all() -> Vec<(Case, Run)> {
    Case::table(rules::for_clients(), CASES)
}

/// Fails unless the program can connect on each carrier.
pub(crate) fn jobs<'a>(
    args: &Args,
    choice: &Choice,
    program: &Path,
) -> Result<Vec<Job<'a>>, String> {
    let mut jobs = Vec::new();
    let carriers: Vec<_> = args.carriers().filter(|&it| it != Carrier::Websocket).collect();
    for &carrier in &carriers {
        let patience = Duration::from_secs(args.timeout.into());
        let setup = Setup { command_line: args.command_line(program), carrier, patience };
        setup.connect(Fault::None).map_err(|why| {
            args.with_carrier_hint(format!("no Session over {}: {why}", carrier.name()))
        })?;
        for (case, run) in all().into_iter().filter(|(case, _)| choice.takes(case)) {
            // HTTP has no order and no credit, and a daemon on stdio ends with its pipes.
            let only = match case.rule.id {
                "CLI-2" | "CLI-6" => Carrier::Stdio,
                "CLI-3" | "CLI-7" => Carrier::Http,
                _ if case.name.ends_with("new session") => Carrier::Http,
                _ => carrier,
            };
            let setup = setup.clone();
            let run = move || {
                skip_unless(only == carrier, &format!("it needs the carrier {}", only.name()))?;
                run(&setup)
            };
            if only == carrier || !carriers.contains(&only) {
                jobs.push(Job { case, carrier, run: Box::new(run) });
            }
        }
    }
    Ok(jobs)
}

fn append() -> Value {
    json!({ "task": "append", "path": "/tally", "text": "once" })
}

fn download(client: &Client) -> Value {
    json!({ "task": "download", "path": "/download", "to": client.file() })
}

fn uploads(client: &mut Client) -> Check {
    let content = noise(400_000);
    std::fs::write(client.file(), &content)?;
    client.does(json!({ "task": "upload", "from": client.file(), "path": "/upload" }))?;
    let committed = client.stage().committed.clone();
    client.that(
        committed == content,
        "the file's bytes",
        format_args!("{} others", committed.len()),
    )
}

fn gives_sizes(client: &mut Client) -> Check {
    let sizes =
        client.does(json!({ "task": "sizes", "paths": ["/size/1", "/size/2", "/size/3"] }))?;
    client.that(sizes == json!([1, 2, 3]), "[1,2,3]", sizes)
}

fn a_sound_daemon_gets_sound_requests(setup: &Setup) -> Check {
    let mut client = setup.connect(Fault::None)?;
    gives_sizes(&mut client)?;
    client.does(append())?;
    client.does(append())?;
    let applied = client.stage().applied;
    client.has_kept("CLI-1")?;
    client.that(applied == 2, "two appends, each under an id of its own", applied)
}

fn a_sound_daemon_gets_sound_transfers(setup: &Setup) -> Check {
    let mut client = setup.connect(Fault::None)?;
    client.does(download(&client))?;
    client.that(
        std::fs::read(client.file())? == noise(DOWNLOAD_BYTES),
        "the bytes that were sent",
        "others",
    )?;
    uploads(&mut client)?;
    client.has_kept("CLI-1")
}

fn replies_may_come_in_any_order(setup: &Setup) -> Check {
    gives_sizes(&mut setup.connect(Fault::Reorder)?)
}

/// Gives the client, and whether it has reported success.
fn loses_a_reply(setup: &Setup, fault: Fault) -> Check<(Client, bool)> {
    let mut client = setup.connect(fault)?;
    let is_success = client.tries(append())?.is_ok();
    let (applied, was_told) = {
        let stage = client.stage();
        (stage.applied, stage.has_told_of_it)
    };
    client.that(
        applied == 1,
        "that the append is applied once",
        format_args!("{applied} times"),
    )?;
    client.that(
        was_told || !is_success,
        "an error, since no reply has said that it was applied",
        "success",
    )?;
    Ok((client, is_success))
}

fn a_mutation_whose_reply_is_lost_is_not_repeated(setup: &Setup) -> Check {
    loses_a_reply(setup, Fault::Cut).map(drop)
}

fn a_mutation_is_not_sent_to_a_new_generation(setup: &Setup) -> Check {
    loses_a_reply(setup, Fault::CutAndRestart).map(drop)
}

fn a_mutation_is_not_sent_to_a_new_session(setup: &Setup) -> Check {
    loses_a_reply(setup, Fault::CutAndExpire).map(drop)
}

fn a_lost_reply_is_asked_for_again(setup: &Setup) -> Check {
    let (client, is_success) = loses_a_reply(setup, Fault::Cut)?;
    client.that(is_success, "success, which the ledger can show", "an error")
}

fn refuses_the_download(setup: &Setup, fault: Fault) -> Check {
    let mut client = setup.connect(fault)?;
    let answer = client.tries(download(&client))?;
    let has_sent = client.stage().has_sent_the_download;
    client.that(
        has_sent,
        "that it starts the download",
        answer.as_ref().unwrap_or_else(|error| error),
    )?;
    client.that(answer.is_err(), "an error", "success")
}

fn a_wrong_digest_is_refused(setup: &Setup) -> Check {
    refuses_the_download(setup, Fault::WrongDigest)
}

fn a_changed_byte_is_refused(setup: &Setup) -> Check {
    refuses_the_download(setup, Fault::ChangedByte)
}

fn a_download_that_ends_early_is_refused(setup: &Setup) -> Check {
    refuses_the_download(setup, Fault::EarlyEnd)
}

fn an_upload_waits_for_credit(setup: &Setup) -> Check {
    let mut client = setup.connect(Fault::NoCredit)?;
    let uploaded = uploads(&mut client);
    client.has_kept("CLI-6").and(uploaded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_has_a_case_and_every_case_a_rule() {
        assert_eq!(all().len(), CASES.len());
        assert!(rules::for_clients().all(|rule| CASES.iter().any(|row| row.0 == rule.id)));
    }
}
