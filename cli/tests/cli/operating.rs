//! A daemon as its operator meets it: checks, stopping, the audit log, Sessions and metrics.

use std::io::{BufRead, BufReader, Read, Write};

use serde_json::{Value, json};

use crate::rig::*;

/// Forbidding sudo puts each Session in a worker.
const BACKENDS: [&str; 2] = ["--allow-sudo true", "--allow-sudo false"];

fn serve(folder: &Folder, flags: &str) -> (Running, String) {
    folder.ok("echo the-token > token");
    let (envd, eip) = folder.serve(&format!("--token-file token {flags}"));
    (envd, format!("{eip} --token-file token"))
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn check_finds_mistakes_and_writes_nothing() {
    let folder = Folder::new();
    folder.ok(r#"echo '{"idle_timout_ms": 5}' > bad.json; envd check; envd check serve --audit-log audit"#);
    assert_eq!(folder.ok("ls"), "bad.json\n");
    folder.fails("envd check --config bad.json", 1, "did you mean `idle_timeout_ms`");
    folder.fails("envd check serve --token-file absent", 1, "token file");
    folder.fails("envd check dial ws://127.0.0.1:1 --token-file absent", 1, "token file");
    folder.fails("envd check --audit-log absent/audit", 1, "in a folder that exists");
    folder.fails("envd check --audit-failure ignore", 1, "audit_failure");
}

#[test]
fn a_stop_gives_commands_their_time_and_tells_their_hosts() {
    for backend in BACKENDS {
        let folder = Folder::new();
        let (mut envd, eip) = serve(&folder, &format!("{backend} --shutdown-grace-ms 600000"));
        let health = format!("envd health {}", eip.split(' ').nth(2).unwrap());
        folder.ok(&format!("mkfifo gate; {health}"));
        // The trap is not in the first process, which ends at once.
        let script =
            r#"(trap "echo term; cat gate; exit 0" TERM; echo ready; sleep 600 & wait) & wait"#;
        let mut host = folder.start(&format!("{eip} run -c '{script}'"));
        let mut printed = BufReader::new(host.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(printed.next().unwrap(), "ready");
        folder.ok(&format!("kill {}", envd.0.id()));
        assert_eq!(printed.next().unwrap(), "term");
        folder.fails(&health, 1, "the daemon is stopping");
        folder.fails(&format!("{eip} run true"), 125, "the daemon is stopping");
        folder.ok("echo tidied > gate");
        assert_eq!(printed.next().unwrap(), "tidied");
        line_from(host.0.stderr.as_mut(), "the daemon was stopped");
        assert!(!host.0.wait().unwrap().success() && envd.0.wait().unwrap().success());
        folder.fails(&health, 1, "refused");
    }
}

#[test]
fn a_command_that_ignores_the_stop_is_killed_after_the_grace() {
    let folder = Folder::new();
    let (mut envd, eip) = serve(&folder, "--shutdown-grace-ms 50");
    let mut host =
        folder.start(&format!("{eip} run -c 'trap \"\" TERM; echo pid $$; exec sleep 600'"));
    let pid = line_from(host.0.stdout.as_mut(), "pid").replace("pid ", "");
    folder.ok(&format!("kill {}", envd.0.id()));
    assert!(envd.0.wait().unwrap().success() && !std::fs::exists(format!("/proc/{pid}")).unwrap());
}

#[test]
fn the_audit_log_has_what_was_done_and_no_secret() {
    for backend in BACKENDS {
        let folder = Folder::new();
        let (mut envd, eip) = serve(&folder, &format!("{backend} --audit-log audit"));
        folder.ok(&format!(
            "echo content-secret > f; {eip} run -e KEY=value-secret -- sh -c 'exit 3' 'a\nb' || true
             {eip} cp f :g; mv audit audit.1; {eip} cp :g h; echo wrong-secret > token
             EIP_TOKEN=other-secret {} ls 2> /dev/null || kill {}",
            eip.replace("--token-file token", ""),
            envd.0.id()
        ));
        assert!(envd.0.wait().unwrap().success());
        let texts = ["audit.1", "audit"].map(|name| folder.ok(&format!("cat {name}")));
        assert!(!texts.concat().contains("secret") && !texts.concat().contains("the-token"));
        let argv = json!(["sh", "-c", "exit 3", "a\nb"]);
        for (text, wanted) in [
            (
                &texts[0],
                json!({ "outcome": "requested", "token": "default", "argv": argv, "variables": ["KEY"] }),
            ),
            (
                &texts[0],
                json!({ "outcome": "done", "token": "default", "argv": argv, "exit_code": 3 }),
            ),
            (
                &texts[0],
                json!({ "outcome": "done", "path": folder.join("g").canonicalize().unwrap() }),
            ),
            (&texts[1], json!({ "method": "file.open_reader", "audit_version": 1 })),
            (&texts[1], json!({ "outcome": "refused", "reason": "the token is missing or wrong" })),
        ] {
            let has_all =
                |line: &Value| wanted.as_object().unwrap().iter().all(|(key, it)| line[key] == *it);
            assert!(lines(text).iter().any(has_all), "{wanted} is not in {text}");
        }
    }
}

#[test]
fn nothing_runs_unrecorded_unless_the_setting_allows_it() {
    for (setting, runs) in [("", false), ("--audit-failure continue", true)] {
        let folder = Folder::new();
        folder.ok("mkdir log");
        let (_envd, eip) = serve(&folder, &format!("--audit-log log/audit {setting}"));
        let (_, _, complaint) = folder.run(&format!("mv log gone; {eip} run touch ran"));
        assert_eq!((folder.join("ran").exists(), complaint.contains("audit log")), (runs, !runs));
        assert!(
            folder
                .ok(&format!("mkdir log; {eip} run true; cat log/audit"))
                .contains(r#"["touch","ran"]"#)
        );
    }
}

#[test]
fn another_hosts_session_is_listed_and_ended() {
    for backend in BACKENDS {
        let folder = Folder::new();
        let (_envd, eip) = serve(&folder, backend);
        let mut host = folder.start(&format!("{eip} run -c 'echo ready; sleep 600'"));
        line_from(host.0.stdout.as_mut(), "ready");
        let table = folder.ok(&format!("{eip} sessions"));
        let row = table.lines().nth(1).unwrap();
        assert!(
            ["default", "127.0.0.1:", "attached", "sleep 600"].iter().all(|it| row.contains(it)),
            "{table}"
        );
        folder.fails(&format!("{eip} sessions --end ''"), 2, "too little");
        assert_eq!(
            folder.ok(&format!("{eip} sessions --end {}; {eip} --json sessions", &row[..10])),
            ""
        );
        assert!(!host.0.wait().unwrap().success());
    }
}

#[test]
fn metrics_are_pushed_and_commands_do_not_see_the_collectors_key() {
    let (folder, collector) = (Folder::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let mut envd = folder.start(&format!(
        "env OTEL_EXPORTER_OTLP_ENDPOINT=http://{}/base OTEL_EXPORTER_OTLP_HEADERS=key=a%20secret \
         OTEL_SERVICE_NAME=box OTEL_METRIC_EXPORT_INTERVAL=100 envd serve --listen 127.0.0.1:0",
        collector.local_addr().unwrap()
    ));
    let eip = line_from(envd.0.stdout.as_mut(), "eip --on").replace(" info", "");
    assert!(
        !folder
            .run(&format!("{eip} run -c 'env; cat /proc/{}/environ'", envd.0.id()))
            .1
            .contains("20secret")
    );
    let has_processors = |socket: std::io::Result<std::net::TcpStream>| {
        let mut socket = BufReader::new(socket.unwrap());
        let head: Vec<_> =
            socket.by_ref().lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
        assert!(
            head[0].starts_with("POST /base/v1/metrics ") && head.contains(&"Key: a secret".into()),
            "{head:?}"
        );
        let body: Value =
            serde_json::Deserializer::from_reader(&mut socket).into_iter().next().unwrap().unwrap();
        socket.get_mut().write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").unwrap();
        let sent = &body["resourceMetrics"][0];
        assert!(sent["resource"].to_string().contains(r#"{"stringValue":"box"}"#), "{sent}");
        sent["scopeMetrics"][0]["metrics"].as_array().unwrap().iter().any(|metric| {
            metric["name"] == "envd_system_logical_cpus"
                && metric["gauge"]["dataPoints"][0]["asDouble"].as_f64() >= Some(1.0)
        })
    };
    assert!(collector.incoming().take(100).any(has_processors));
}
