use crate::rig::*;

#[test]
fn tens_of_mib_pass_through_all_three_streams() {
    Folder::new().ok("head -c 24M /dev/urandom > in
         eip run -- tee /dev/stderr < in > out 2> err
         cmp in out; cmp in err");
}

#[test]
fn the_exit_code_is_the_commands() {
    let folder = Folder::new();
    assert_eq!(
        folder.run("eip run sh -c 'echo o; echo e >&2; exit 42'"),
        (42, "o\n".into(), "e\n".into())
    );
    assert_eq!(folder.run("eip run --timeout 0.01 sleep 600").0, 124);
    assert_eq!(folder.run("eip run sh -c 'kill -KILL $$'").0, 137);
    folder.fails("eip run sh -c 'ulimit -c 0; kill -SEGV $$'", 139, "SIGSEGV");
    folder.fails("touch plain; eip run ./plain", 126, "not executable");
    folder.fails("eip run no-such-tool", 127, "no-such-tool: command not found");
    folder.fails("echo '#!/absent' > s; chmod +x s; eip run ./s", 126, "interpreter");
    folder.fails("eip run --cwd absent true", 125, "absent: not a usable working directory");
    folder.fails("eip run --timeout soon true", 2, "--timeout");
}

#[test]
fn options_before_the_program_are_ours_and_after_it_are_its() {
    let script = r#"mkdir sub; B=two eip run --cwd sub -e A=x=1 --env B sh -c 'echo ${PWD##*/} $A $B $0' --json"#;
    assert_eq!(Folder::new().ok(script), "sub x=1 two --json\n");
    assert_eq!(Folder::new().ok("echo kept | { eip run -n cat; cat; }"), "kept\n");
}

#[test]
fn either_end_of_the_pipe_may_leave_early() {
    let folder = Folder::new();
    assert_eq!(folder.run("eip run yes | head -1"), (141, "y\n".into(), String::new()));
    assert_eq!(folder.ok("eip run head -1 < <(yes)"), "y\n");
}

#[test]
fn an_interrupt_is_passed_on() {
    let folder = Folder::new();
    for (script, code) in
        [("trap \"exit 7\" INT; (echo up; exec sleep 600)", 7), ("echo up; exec sleep 600", 130)]
    {
        let mut eip = folder.start(&format!("eip --on 'stdio:envd stdio' run sh -c '{script}'"));
        line_from(eip.0.stdout.as_mut(), "up");
        folder.ok(&format!("kill -INT {}", eip.0.id()));
        assert_eq!(eip.0.wait().unwrap().code(), Some(code));
    }
}

#[test]
fn a_refusal_is_in_the_users_words() {
    let folder = Folder::new();
    for (line, message) in [
        (
            "eip run a:b",
            r#""a:b" is not the name of a program; give its path, or run it in a shell"#,
        ),
        ("eip run /", "/: is a folder, and not a program"),
        ("eip run /absent", "/absent: No such file or directory"),
        (
            "eip run --cwd /absent true",
            "the command was not started: /absent: not a usable working directory: No such file or directory",
        ),
    ] {
        assert_eq!(folder.run(line).2, format!("eip: {message}\n"));
    }
    assert_eq!(folder.ok("eip run sh -c 'echo $#' sh $(seq 5000)"), "5000\n");
}

#[test]
fn long_output_ends_no_command_under_small_limits() {
    let limits =
        r#"{"limits": {"max_output_bytes_per_stream": 200000, "max_spool_bytes": 400000}}"#;
    let script = format!(
        "echo '{limits}' > small.json; export EIP_TARGET='stdio:envd stdio --config small.json'
         eip run seq 1000000 | cmp - <(seq 1000000)
         eip shell seq 200000 | tr -d '\\r' | tail -n 1"
    );
    assert_eq!(Folder::new().ok(&script), "200000\n");
}

/// A daemon behind a relay. That runs `$2` in place of passing a request that matches `$1`.
const RELAY: &str = r#"LC_ALL=C
    while IFS= read -r header; do
        [[ $header == Content-Length:* ]] && length=${header//[^0-9]/}
        head+=$header$'\n'
        [ "$header" = $'\r' ] || continue
        IFS= read -rN "$length" body
        if [[ $body =~ $1 ]]; then $2; else printf %s "$head$body"; fi; head=
    done | envd stdio"#;

#[test]
fn a_lost_daemon_is_reported_with_what_is_known_of_the_command() {
    let folder = Folder::new();
    std::fs::write(folder.join("relay"), RELAY).unwrap();
    for (method, known) in [
        ("x.process.start", "it is unknown whether the command started"),
        ("output.read", "the command started, but it is unknown how far it got"),
    ] {
        let line = format!("eip --on 'stdio:bash relay {method} exit' run -n sleep 600");
        folder.fails(&line, 125, known);
    }
}

#[test]
fn a_short_command_needs_no_call_that_follows_its_start() {
    let folder = Folder::new();
    std::fs::write(folder.join("relay"), RELAY).unwrap();
    // Each of those needs the handle or a reference, and so a second round trip.
    let on = "--on 'stdio:bash relay handle|reference true'";
    let line = format!("timeout 60 eip {on} run sh -c 'cat; echo err >&2; exit 3' <<< out");
    assert_eq!(folder.run(&line), (3, "out\n".into(), "err\n".into()));
}

#[test]
fn the_terminal_is_read_only_in_the_foreground() {
    let folder = Folder::new();
    // `wait` also returns when a job is stopped. The second job is stopped while it reads.
    let session = r#"set -m
        eip run true & wait $!; echo "first $?" > result
        eip run sh -c 'sleep 0.2; kill -TSTP $(cat pid); until [ -e go ]; do sleep 0.01; done; sleep 0.2' &
        echo $! > pid; fg; bg; touch go; wait $(cat pid); echo "second $?" >> result
        eip run sh -c 'touch begun; head -n 1' >> result &
        until [ -e begun ]; do sleep 0.01; done; fg"#;
    std::fs::write(folder.join("session"), session).unwrap();
    folder.ok(
        "{ until [ -e begun ]; do sleep 0.01; done; echo typed; } | script -qec 'bash session' /dev/null",
    );
    assert_eq!(folder.ok("cat result"), "first 0\nsecond 0\ntyped\n");
}
