//! What runs, and how it ends.

use super::prelude::*;

cases! {
    "RUN-1" arguments_and_scripts_arrive_untouched,
    "RUN-2" a_request_changes_the_environment_but_not_reserved_names,
    "RUN-2" the_environment_is_inherited_without_the_settings_of_the_daemon,
    "RUN-3" a_command_has_its_own_directory_group_and_pipes,
    "RUN-4" a_request_that_cannot_run_is_refused,
    "RUN-4" a_full_session_is_busy_and_a_refusal_costs_no_room,
    "RUN-5" what_is_missing_is_named_and_a_link_keeps_its_name,
    "RUN-6" a_command_starts_from_a_clean_slate,
    "RUN-7" every_advertised_command_can_run_at_once,
    "RUN-7" a_script_of_the_advertised_size_runs,
    "END-1" the_status_tells_how_a_command_ended,
    "END-1" a_cancelled_command_is_killed_and_keeps_its_output,
    "END-2" cleanup_is_complete_only_when_the_tree_is_gone,
    "END-3" the_group_ends_with_its_first_process,
    "END-4" a_descendant_that_got_away_is_ended_and_no_other,
    "END-4" what_a_descendant_relays_just_after_the_exit_is_kept,
    "END-5" a_wait_that_runs_out_leaves_the_command_alone,
    "END-6" a_signal_reaches_the_group_and_does_not_escalate,
}

fn arguments_and_scripts_arrive_untouched(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prints(argv("printf", &["%s|", "$HOME *", "", "é\n"]), "$HOME *||é\n|")?;
    host.prints(host.script("cat <<'END'\n\"é\" $x \\n `y`\nEND"), "\"é\" $x \\n `y`\n")?;
    host.sh("echo 'echo plain $1' > plain-tool; chmod +x plain-tool")?;
    host.prints(argv(&host.spelled("plain-tool"), &["ran"]), "plain ran\n")?;
    let own_path = json!({ "request": { "environment": { "set": { "PATH": host.folder } } } });
    host.fails("shell.exec", with(argv("plain-tool", &[]), own_path), "denied").map(drop)
}

fn a_request_changes_the_environment_but_not_reserved_names(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let changes = |changes| json!({ "environment": changes });
    host.prints(
        host.script_with(
            "echo $BOTH ${HOME-unset}",
            changes(json!({ "set": { "BOTH": "a b" }, "unset": ["BOTH", "HOME"] })),
        ),
        "a b unset\n",
    )?;
    host.prints(host.script("echo ${BOTH-unset}"), "unset\n")?;
    for name in ["EIP_X", "a13n_envd_x", "1A", "A=B", "É"] {
        host.fails(
            "shell.exec",
            host.script_with(":", changes(json!({ "set": { name: "" } }))),
            "invalid_params",
        )?;
    }
    Ok(())
}

fn the_environment_is_inherited_without_the_settings_of_the_daemon(lab: &Lab) -> Check {
    let mut host = lab.session_with(json!({}))?;
    let unset = json!({ "environment": { "unset": ["CONFORMANCE_UNSET"] } });
    host.prints(
        host.script_with(
            "env | grep -E '^(CONFORMANCE|EIP|A13N_ENVD)_' | cut -d = -f 1; echo $CONFORMANCE_KEPT",
            unset,
        ),
        "CONFORMANCE_KEPT\n1\n",
    )
}

fn a_command_has_its_own_directory_group_and_pipes(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("sub/f", "")?;
    host.prints(host.script_with("ls; cd /", json!({ "cwd": host.path("sub") })), "f\n")?;
    host.prints(host.script("ls"), "sub\n")?;
    host.sh("kill -0 -$$ && ! [ -t 0 ] && ! [ -t 1 ] && [ -p /dev/stdout ] && [ -p /dev/stderr ]")
        .map(drop)
}

fn a_request_that_cannot_run_is_refused(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.sh("echo '#!/no/such/interpreter' > orphan; chmod +x orphan")?;
    let limits = |limits| host.script_with(":", json!({ "limits": limits }));
    let mut refusals = vec![
        (argv("true", &["\0"]), json!({ "error_type": "invalid_params" })),
        (argv("bin/true", &[]), json!({ "error_type": "invalid_params" })),
        (argv("true", &[""; 1025]), json!({ "error_type": "invalid_params" })),
        (limits(json!({ "wall_time_ms": 0 })), json!({ "error_type": "invalid_params" })),
        (
            limits(
                json!({ "wall_time_ms": host.limit("max_operation_duration_ms").saturating_add(1) }),
            ),
            json!({ "error_type": "invalid_params" }),
        ),
        (
            json!({ "request": { "command": { "kind": "shell", "profile_id": "absent", "script": ":" } } }),
            json!({ "error_type": "unsupported" }),
        ),
        (
            argv("no-such-tool", &[]),
            json!({ "error_type": "denied", "retry_hint": "after_refresh" }),
        ),
        (
            host.script_with(":", json!({ "cwd": host.path("absent") })),
            json!({ "error_type": "denied" }),
        ),
        (argv(&host.spelled("orphan"), &[]), json!({ "error_type": "command_start_failed" })),
    ];
    if host.descriptor["execution_features"]["process_count_limit"] == false {
        refusals
            .push((limits(json!({ "process_count": 5 })), json!({ "error_type": "unsupported" })));
    }
    refusals
        .into_iter()
        .try_for_each(|(params, pattern)| host.refuses("shell.exec", params, pattern).map(drop))
}

fn a_full_session_is_busy_and_a_refusal_costs_no_room(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_processes": 1 }))?;
    host.fails("process.start", argv("no-such-tool", &[]), "denied")?;
    host.start("cat")?;
    host.fails("shell.exec", host.script(": > ran"), "busy")?;
    host.has_entries("")
}

fn what_is_missing_is_named_and_a_link_keeps_its_name(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.refuses(
        "shell.exec",
        argv("no-such-tool", &[]),
        json!({ "field": "executable_spec", "safe_detail": "no-such-tool" }),
    )?;
    host.refuses(
        "shell.exec",
        host.script_with(":", json!({ "cwd": host.path("absent") })),
        json!({ "field": "cwd", "safe_detail": host.spelled("absent") }),
    )?;
    host.sh("printf '#!/bin/sh\\necho $0' > tool; chmod +x tool; ln -s tool alias")?;
    host.prints(argv(&host.spelled("alias"), &[]), &(host.spelled("alias") + "\n"))
}

fn a_command_starts_from_a_clean_slate(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    // A shell would mend `PWD`, and `env` would put the machine's secrets in the report.
    let folder = argv("awk", &[r#"BEGIN { printf "%s", ENVIRON["PWD"] }"#]);
    host.prints(folder, &host.spelled(""))?;
    skip_unless(host.device["system_info"]["os"] == "linux", "it needs /proc")?;
    host.prints(host.script("ls /proc/$$/fd; true"), "0\n1\n2\n")?;
    // gVisor does not show the masks.
    host.prints(argv("sed", &["-nE", "/^Sig(Ign|Blk):.*[1-9a-f]/p", "/proc/self/status"]), "")
}

fn every_advertised_command_can_run_at_once(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    skip_unless(host.limit("max_processes") <= 512, "the limit is too high to reach")?;
    let processes = (0..host.limit("max_processes"))
        .map(|_| host.start("exec cat"))
        .collect::<Check<Vec<_>>>()?;
    processes.iter().try_for_each(|process| {
        host.gives(
            "process.kill",
            of(process, json!({})),
            json!({ "process": { "status": { "signal": "kill" } } }),
        )
        .map(drop)
    })
}

fn a_script_of_the_advertised_size_runs(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let most = number(&host.descriptor["shell_profiles"][0]["max_script_bytes"])
        .min(host.limit("max_request_bytes") / 4);
    skip_unless(most > 100, "there is no shell")?;
    let filler = "é\"$".repeat(usize::try_from(most.min(4 << 20) - 50).unwrap_or_default() / 4);
    host.prints(
        host.script(&format!("echo $# $(wc -c <<'END'\n{filler}\nEND\n)")),
        &format!("0 {}\n", filler.len() + 1),
    )
}

fn the_status_tells_how_a_command_ended(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for (params, status, outcome) in [
        (
            host.script("exit 200"),
            json!({ "phase": "exited", "termination_reason": "exit", "exit_code": 200, "signal": null }),
            "succeeded",
        ),
        (
            host.script("kill -TERM $$"),
            json!({ "phase": "signaled", "termination_reason": "signal", "exit_code": null, "signal": "terminate" }),
            "succeeded",
        ),
        (host.script("kill -USR1 $$"), json!({ "phase": "signaled", "signal": null }), "succeeded"),
        (
            host.script_with("sleep 600", json!({ "limits": { "wall_time_ms": 300 } })),
            json!({ "phase": "timed_out", "termination_reason": "timeout" }),
            "timed_out",
        ),
    ] {
        host.gives(
            "shell.exec",
            params,
            json!({ "status": status, "receipt": { "outcome": outcome } }),
        )?;
    }
    Ok(())
}

fn a_cancelled_command_is_killed_and_keeps_its_output(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let (_, running) = host.begin("slow", "trap '' TERM INT; echo printed")?;
    host.ok("operation.cancel", json!({ "target_operation_id": "slow" }))?;
    let result = json!({ "status": { "phase": "cancelled" }, "receipt": { "outcome": "cancelled" }, "output": { "stdout": { "preview": data("printed\n") } } });
    host.answers(&running, json!({ "result": result })).map(drop)
}

fn cleanup_is_complete_only_when_the_tree_is_gone(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process = host.start("sleep 600 & echo $!; wait")?;
    let pid = host.first_output(&process)?;
    host.gives(
        "process.inspect",
        of(&process, json!({})),
        json!({ "process": { "status": { "cleanup": "pending" } } }),
    )?;
    let closed = json!({ "producer_complete": true });
    host.gives("process.kill", of(&process, json!({})), json!({ "process": { "status": { "cleanup": "complete" }, "output": { "stdout": closed, "stderr": closed } } }))?;
    host.is_alive(&pid, false)
}

fn the_group_ends_with_its_first_process(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let pid = host.sh("sleep 600 > /dev/null 2>&1 & echo $!")?;
    host.is_alive(&pid, false)
}

/// Leaves a process that has its own session, no parent and no environment, and prints its id.
const ESCAPE: &str = "mkfifo $$; (setsid env -i /bin/sh -c 'echo $$; exec sleep 20' > $$ 2> /dev/null &); head -n 1 $$";

fn a_descendant_that_got_away_is_ended_and_no_other(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let bystander = host.start(&format!("{ESCAPE}; cat"))?;
    let (spared, escaped) = (host.first_output(&bystander)?, host.sh(ESCAPE)?);
    host.is_alive(&escaped, false)?;
    host.is_alive(&spared, true)
}

fn what_a_descendant_relays_just_after_the_exit_is_kept(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    // `sort` prints only once the first process has gone.
    host.prints(host.script("mkfifo relay; sort < relay & exec > relay; echo b; echo a"), "a\nb\n")
}

fn a_wait_that_runs_out_leaves_the_command_alone(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process = host.start("cat")?;
    host.fails(
        "process.wait",
        within(20, of(&process, json!({ "condition": "initial_terminal" }))),
        "timeout",
    )?;
    host.ok("process.close_stdin", of(&process, json!({})))?;
    let ended = host.finish(&process)?;
    host.fit(&ended["status"], json!({ "exit_code": 0 }))
}

fn a_signal_reaches_the_group_and_does_not_escalate(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    skip_unless(
        host.descriptor["execution_features"]["signal_terminate"] == true,
        "signals are not advertised",
    )?;
    let process =
        host.start("trap : TERM; sh -c 'echo ready; exec sleep 600'; : > survived; cat; exit 9")?;
    host.first_output(&process)?;
    let signal = of(&process, json!({ "signal": "terminate" }));
    host.gives("process.signal", signal.clone(), json!({ "accepted": true }))?;
    host.await_file("survived")?;
    host.ok("process.close_stdin", of(&process, json!({})))?;
    host.finish(&process)?;
    host.gives("process.signal", signal, json!({ "accepted": false }))?;
    host.gives(
        "process.kill",
        of(&process, json!({})),
        json!({ "process": { "status": { "exit_code": 9 } } }),
    )
    .map(drop)
}
