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
