//! Named environments, from a shell.

use std::process::Stdio;

use serde_json::json;

use crate::docker::engine::{self, containers, docker};
use crate::rig::*;
use crate::stand_in::e2b::API_KEY;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Docker, Kind::E2b, Kind::Http, Kind::Kubernetes] => detached_commands_outlive_eip);
    cases!(suite, [Kind::Docker, Kind::Http] => a_terminal_and_a_flood_pass_through);
    for kind in [Kind::Docker, Kind::Http] {
        suite.add(
            "a_port_is_forwarded",
            kind,
            std::path::Path::new("/bin/busybox").exists(),
            a_port_is_forwarded,
        );
    }
    cases!(suite, [Kind::Direct, Kind::Local] => detach_is_refused_where_the_daemon_would_end);
    cases!(suite, [Kind::Docker] => two_callers_get_one_container, a_failed_entry_keeps_its_state, an_image_needs_no_file);
}

/// Runs a script in which `$N` names the rig's environment. Gives its exit code, stdout and stderr.
pub(crate) async fn shell(rig: &Rig, script: &str) -> (i32, String, String) {
    let (folder, name) = (rig.path("config/eip/environments"), &rig.options.environment_id);
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join(format!("{name}.json")), json!(rig.spec()).to_string()).unwrap();
    std::fs::write(folder.join(format!("{name}.backend.json")), rig.options.backend.to_string())
        .unwrap();
    let path = format!(
        "{}:{}",
        program("eip").parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let mut bash = tokio::process::Command::new("bash");
    bash.args(["-euo", "pipefail", "-c", script])
        .current_dir(rig.path("work"))
        .stdin(Stdio::null());
    bash.envs([
        ("PATH", &*path),
        ("N", name),
        ("EIP_TARGET", name),
        ("EIP_TOKEN", TOKEN),
        ("E2B_API_KEY", API_KEY),
    ]);
    let output = bash
        .env("XDG_CONFIG_HOME", rig.path("config"))
        .env("XDG_STATE_HOME", rig.path("state"))
        .output()
        .await
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

pub(crate) async fn ok(rig: &Rig, script: &str) -> String {
    let (code, stdout, stderr) = shell(rig, script).await;
    assert_eq!((code, &*stderr), (0, ""), "{script}");
    stdout
}

pub(crate) async fn fails(rig: &Rig, script: &str, complaint: &str) {
    let (code, _, stderr) = shell(rig, script).await;
    assert!(code != 0 && stderr.contains(complaint), "{script}: {stderr}");
}

async fn name_the_device(rig: &Rig) {
    if rig.kind == Kind::Http {
        fails(rig, "eip info", "--device ID").await;
        ok(rig, "eip env up $N --device rig").await;
    }
}

async fn a_port_is_forwarded(rig: &mut Rig) {
    name_the_device(rig).await;
    let port = listen().await.0.local_addr().unwrap().port();
    let script = format!(
        r#"
        head -c 5000000 /dev/urandom > ../sent; eip cp ../sent :page
        server=$(eip run -d -- /bin/busybox httpd -f -p 127.0.0.1:{port})
        eip call port.wait '{{"target": {{"protocol": "tcp", "address": "loopback", "port": {port}}}, "desired_status": "listening",
            "context": {{"operation_id": "w", "timeout_ms": 60000}}}}' > /dev/null
        coproc {{ exec eip forward 0:{port}; }}
        trap "kill $COPROC_PID; eip kill $server" EXIT
        read address rest <&${{COPROC[0]}}
        for n in 1 2 3; do /bin/busybox wget -qO- http://$address/page | cmp - ../sent; done
        echo ${{address%:*}}"#
    );
    assert_eq!(ok(rig, &script).await, "127.0.0.1\n");
}

async fn a_terminal_and_a_flood_pass_through(rig: &mut Rig) {
    name_the_device(rig).await;
    let (code, screen, _) = shell(rig, "echo 'tty; exit 7' | eip shell").await;
    assert!(code == 7 && screen.contains("/dev/pts/"), "{code} {screen}");
    assert_eq!(ok(rig, "eip run -- head -c 20000000 /dev/zero | wc -c").await, "20000000\n");
}

async fn detached_commands_outlive_eip(rig: &mut Rig) {
    name_the_device(rig).await;
    let script = r#"
        eip run -- mkfifo started gate
        id=$(eip run --detach -- sh -c 'echo one; echo > started; cat gate')
        other=$(eip run -d -- sleep 600)
        eip run -- cat started > /dev/null
        eip logs $id
        eip kill $other
        eip run -- sh -c 'echo two > gate'
        eip logs -f $id
        eip ps | grep -o 'ended by the kill signal  *sleep 600' | tr -s ' '"#;
    assert_eq!(ok(rig, script).await, "one\none\ntwo\nended by the kill signal sleep 600\n");
    fails(rig, "eip logs 999", "no command \"999\"").await;
    fails(rig, "eip run -d -- absent", "command not found").await;
}

async fn detach_is_refused_where_the_daemon_would_end(rig: &mut Rig) {
    assert_eq!(
        ok(rig, "echo piped | eip run -- cat | eip run --shell 'cat | cat'").await,
        "piped\n"
    );
    for target in ["$N", "local", "'stdio:envd stdio'"] {
        fails(rig, &format!("eip --on {target} run -d -- cat"), "--detach needs").await;
    }
}

async fn two_callers_get_one_container(rig: &mut Rig) {
    // On a slow machine, one of them says that it waits.
    let both = "{ eip run -- hostname & eip run -- hostname; wait $!; } 2> said && sed '/waiting for another program/d' said >&2";
    let names = ok(rig, both).await;
    assert_eq!(names, format!("{}\n", containers(&rig.options.environment_id).concat()).repeat(2));
    let status = "eip env info $N | awk '/^status/ { print $2 }'";
    let script = format!(
        "{status}; eip env stop $N; {status}; eip env up $N | cut -d' ' -f2-; eip env list | grep -c \"^$N  *docker\""
    );
    assert_eq!(ok(rig, &script).await, "running\nstopped\nhas been resumed\n1\n");
    fails(rig, "eip env destroy $N", "--yes").await;
    docker(&["rm", "-f", &containers(&rig.options.environment_id)[0]]);
    assert!(shell(rig, "eip run -- true").await.2.contains("made anew"));
    assert_eq!(ok(rig, &format!("eip env destroy $N --yes; {status}")).await, "absent\n");
}

async fn a_failed_entry_keeps_its_state(rig: &mut Rig) {
    rig.configuration["init_script"] = "false".into();
    fails(rig, "eip env up $N", "init script failed").await;
    let saved = ok(rig, "cat $XDG_STATE_HOME/eip/environments/$N.json").await;
    assert!(saved.contains(&containers(&rig.options.environment_id)[0]));
    rig.configuration["init_script"] = "true".into();
    fails(rig, "eip env up $N", "another configuration").await;
    ok(rig, "eip env destroy -y $N; eip env up $N; rm $XDG_CONFIG_HOME/eip/environments/$N.json; eip env destroy -y $N").await;
    assert!(containers(&rig.options.environment_id).is_empty());
}

async fn an_image_needs_no_file(rig: &mut Rig) {
    let image = engine::image();
    let id = ok(rig, &format!("eip --on docker:{image} run -- hostname")).await;
    assert_eq!(docker(&["ps", "-aq", "--filter", &format!("id={}", id.trim())]), "");
    fails(rig, &format!("eip --on docker:{image} run -d -- true"), "--detach needs").await;
}
