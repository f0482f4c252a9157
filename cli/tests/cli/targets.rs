use std::os::unix::fs::PermissionsExt;

use crate::rig::*;

/// Runs a command and copies a file both ways.
fn exercise(folder: &Folder, eip: &str) {
    let script = format!(
        "head -c 3000000 /dev/urandom > in; {eip} cp in :up; {eip} cp :up down; cmp in down; echo through | {eip} run cat"
    );
    assert_eq!(folder.ok(&script), "through\n");
}

#[test]
fn stdio() {
    let folder = Folder::new();
    exercise(&folder, "EIP_TARGET='stdio:envd stdio' eip");
    folder.fails("eip --on stdio:no-such-daemon info", 2, "cannot start no-such-daemon");
    folder.fails("eip --on stdio:false info", 2, "false ended (exit status: 1)");
    folder.fails("eip --on no:where info", 2, "--on must be");
    folder.fails("eip --on nowhere info", 2, "there is no environment \"nowhere\"");
}

#[test]
fn serve_makes_a_private_token_and_prints_a_line_that_works() {
    let folder = Folder::new();
    let mut envd = folder.start("envd serve --listen 127.0.0.1:0");
    let line = line_from(envd.0.stdout.as_mut(), "eip --on");
    assert!(folder.ok(&line).contains("eip-envd"));
    assert_eq!(
        folder.join("my state/envd/token").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    exercise(&folder, line.trim_end_matches(" info"));

    let (without_token, _) = line.split_once(" --token-file").unwrap();
    folder.fails(&format!("{without_token} info"), 2, "needs a token");
    folder.fails(&format!("EIP_TOKEN=wrong {without_token} info"), 2, "refused the token");
    drop(envd);
    folder.fails(&line, 2, "cannot connect");
}

#[test]
fn plain_text_beyond_loopback_needs_a_flag() {
    let folder = Folder::new();
    folder.fails("envd serve --listen 0.0.0.0:0", 1, "--allow-plaintext");
    folder.fails("EIP_TOKEN=t eip --on listen:0.0.0.0:0 info", 2, "--allow-plaintext");
}

#[test]
fn tls_needs_a_certificate_that_is_trusted() {
    let folder = Folder::new();
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(folder.join("cert.pem"), identity.cert.pem()).unwrap();
    std::fs::write(folder.join("key.pem"), identity.signing_key.serialize_pem()).unwrap();
    std::fs::write(folder.join("token"), "\u{feff}saved-on-windows\r\n").unwrap();
    let mut envd = folder.start(
        "envd serve --listen 127.0.0.1:0 --token-file token --tls-cert cert.pem --tls-key key.pem",
    );
    let line = line_from(envd.0.stdout.as_mut(), "eip --on");
    folder.fails(&line, 2, "give that one with --ca-file");
    let by_name = line.replace("127.0.0.1", "localhost");
    folder.fails(&format!("{by_name} --ca-file cert.pem"), 2, "is not for the name in the URL");
    exercise(&folder, &line.replace(" info", " --ca-file cert.pem"));

    // It is no host, so a daemon that gets through TLS is refused by HTTP.
    let dial = format!(
        "envd dial {} --token-file token",
        line.split(' ').nth(2).unwrap().replace("https", "wss")
    );
    folder.fails(&dial, 1, "give that one with --ca-file");
    folder.fails(&format!("{dial} --ca-file cert.pem"), 1, "405");
}

#[test]
fn a_certificate_of_an_authority_is_named_as_one() {
    let folder = Folder::new();
    folder.ok("openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key -out cert 2>&1");
    let mut envd = folder.start("envd serve --listen 127.0.0.1:0 --tls-cert cert --tls-key key");
    let line = line_from(envd.0.stdout.as_mut(), "eip --on");
    folder.fails(&format!("{line} --ca-file cert"), 2, "-addext basicConstraints");
}

#[test]
fn listen_waits_for_a_daemon_to_dial_in() {
    let folder = Folder::new();
    folder.ok("echo secret > token; head -c 3000000 /dev/urandom > in");
    for action in ["cp in :up", "cp :up down", "run cmp in down"] {
        let mut eip =
            folder.start(&format!("eip --on listen:127.0.0.1:0 --token-file token {action}"));
        let _envd =
            folder.start(&(line_from(eip.0.stderr.as_mut(), "envd dial") + " --token-file token"));
        assert!(eip.0.wait().unwrap().success(), "{action}");
    }
}

#[test]
fn attach_shares_one_daemon_which_leaves_when_it_is_unused() {
    let folder = Folder::new();
    let script = r#"
        export EIP_TARGET="stdio:envd attach --dir . --config-json '{\"disconnect_grace_ms\": 250}'"
        eip run -d -- sleep 600 > /dev/null
        for n in 1 2 3 4; do eip --json info & done | grep -o '"generation":[0-9]*' | sort -u | wc -l
        eip ps | grep -c 'sleep 600'
        kill $(eip run -- sh -c 'cut -d" " -f4 /proc/$(cut -d" " -f4 /proc/$PPID/stat)/stat')
        flock .envd-resident-*/runtime true
        eip ps | wc -l
        flock .envd-resident-*/runtime true"#;
    assert_eq!(folder.ok(script), "1\n1\n1\n");
    let broken = r#"eip --on "stdio:envd attach --dir . --config-json '{\"default_shell\": \"/absent\"}'" info"#;
    folder.fails(broken, 2, "setting `default_shell`");
}

#[test]
fn a_sandbox_behind_a_relay_knows_the_users_name_for_git() {
    let script = r#"mkdir home work; export HOME=$PWD/home; git config --global user.name Noor; cd work
        eip --on 'stdio:eip --sandbox stdio' run git config user.name"#;
    assert_eq!(Folder::new().ok(script), "Noor\n");
}
