//! `eip hub`, `--on hub:NAME` and `envd connect`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::rig::*;

/// A folder in which `eip` may say that it is waiting, as it does on a busy machine.
struct Desk(Folder);

impl Desk {
    fn new() -> Self {
        Self(Folder::new())
    }

    #[track_caller]
    fn ok(&self, source: &str) -> String {
        let (code, stdout, stderr) = self.run(&format!("set -e; {source}"));
        let is_quiet = stderr.lines().all(|line| line.starts_with("eip: still waiting"));
        assert!(code == 0 && is_quiet, "{source}: {code}, {stderr}");
        stdout
    }
}

impl std::ops::Deref for Desk {
    type Target = Folder;

    fn deref(&self) -> &Folder {
        &self.0
    }
}

struct Fleet {
    hub: Running,
    address: String,
    flags: String,
    folder: Desk,
}

impl Fleet {
    fn new(flags: &str) -> Self {
        Self::in_folder(Desk::new(), flags)
    }

    /// No other test uses this address, so the port is still free after a restart.
    fn in_folder(folder: Desk, flags: &str) -> Self {
        let (hub, address) = serve(&folder, "127.20.0.1:0", flags);
        Self { hub, address, flags: flags.into(), folder }
    }

    fn kill(&mut self) {
        self.hub.0.kill().unwrap();
        self.hub.0.wait().unwrap();
    }

    fn start_again(&mut self) {
        self.hub = serve(&self.folder, &self.address, &self.flags).0;
    }

    fn admit(&self, name: &str, flags: &str) -> Running {
        self.folder.ok(&format!("eip hub token {name} {flags} > {name}.token"));
        self.dial(name, name)
    }

    /// It works in the folder `home`.
    fn dial(&self, name: &str, home: &str) -> Running {
        std::fs::create_dir_all(self.folder.join(home)).unwrap();
        self.folder.start(&format!(
            "env -C {home} envd dial ws://{} --token-file ../{name}.token --device-id {name} 2> {home}.log",
            self.address
        ))
    }

    fn listed(&self, name: &str) -> Value {
        let all = self.folder.run("eip --json hub list").1;
        lines(&all).into_iter().find(|device| device["name"] == name).unwrap_or_default()
    }

    #[track_caller]
    fn until(&self, script: &str) {
        self.folder.ok(&format!("until {script}; do [ $SECONDS -lt 90 ]; sleep 0.05; done"));
    }

    fn get(&self, path: &str, token: &str) -> String {
        let (mut socket, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        let token = token.trim();
        write!(socket, "GET {path} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).map(|_| answer).unwrap()
    }
}

fn serve(folder: &Desk, address: &str, flags: &str) -> (Running, String) {
    let mut hub = folder.start(&format!("eip hub serve --listen {address} {flags} 2>> hub.log"));
    let line = line_from(hub.0.stdout.as_mut(), "127.20");
    (hub, line.split(". ").next().unwrap().into())
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_token_is_good_for_one_device_and_is_stored_as_a_hash() {
    let folder = Desk::new();
    folder.fails("eip --on hub:a info", 2, "there is no hub");
    let token = folder.ok("eip hub token a --label os=linux | tee a.token");
    assert!(token.len() == 65 && token.trim().bytes().all(|it| it.is_ascii_hexdigit()), "{token}");
    folder.fails("eip hub token ../a", 2, "a name has");
    let fleet = Fleet::in_folder(folder, "--audit-log audit");
    assert_eq!(fleet.listed("a")["last_seen"], Value::Null);

    fleet.folder.ok("eip hub token b > /dev/null; cp a.token b.token");
    let impostor = fleet.dial("b", "b");
    fleet.until("eip hub list | grep -c 'start that with --device-id a'");
    assert_eq!(fleet.listed("b")["last_seen"], Value::Null);
    drop(impostor);
    let dial = format!("EIP_TOKEN=wrong envd dial ws://{} --device-id a", fleet.address);
    fleet.folder.fails(&dial, 1, "401");

    let _a = fleet.dial("a", "a");
    assert_eq!(fleet.folder.ok("eip --on hub:a run -- echo hello"), "hello\n");
    let row = fleet.folder.ok("eip hub list --label os | tail -n +2 | tr -s ' '");
    assert_eq!(row, format!("a connected {} now os=linux\n", env!("CARGO_PKG_VERSION")));
    fleet.folder.fails("grep -rf a.token 'my state' audit hub.log", 1, "");
    fleet.folder.ok("grep -r $(tr -d '\n' < a.token | sha256sum | cut -c1-64) 'my state'");
    fleet.folder.fails("eip --on hub:aa info", 2, "did you mean a?");
    fleet.folder.fails("eip hub serve --listen 127.20.0.1:0", 2, "another hub is running");
}

#[test]
fn several_programs_use_one_device_each_with_its_own_session() {
    let fleet = Fleet::new("");
    let _a = fleet.admit("a", "");
    let said = fleet.folder.ok(r#"export EIP_TARGET=hub:a; mkfifo a/gate
        eip run -n cat gate > first & eip run -n -c 'touch second; sleep 600' & second=$!
        until [ $(eip sessions | grep -c 'cat gate\|sleep 600') = 2 ]; do sleep 0.05; done
        kill $second; wait $second || true
        eip run -c 'echo passed > gate'; wait; cat first
        head -c 20000000 /dev/urandom > blob; eip cp blob :blob; eip cat blob | cmp blob
        job=$(eip run -d -c 'echo parked; sleep 600'); eip ps | grep -c sleep; eip kill $job; eip logs $job"#);
    assert_eq!(said, "passed\n1\nparked\n");
}

#[test]
fn a_device_that_is_dialling_again_is_waited_for() {
    let fleet = Fleet::new("");
    let a = fleet.admit("a", "");
    fleet.folder.ok("eip --on hub:a info");
    drop(a);
    fleet.until("eip hub list | grep -c 'expected .* ago'");
    let mut waiting = fleet.folder.start("eip --on hub:a run -n echo back");
    line_from(waiting.0.stderr.as_mut(), "a is not connected: it was last seen");
    let _a = fleet.dial("a", "a");
    line_from(waiting.0.stdout.as_mut(), "back");
}

#[test]
fn a_revoked_device_is_cut_off_at_once_and_for_good() {
    let mut fleet = Fleet::new("");
    let _a = fleet.admit("a", "");
    let mut job = fleet.folder.start("eip --on hub:a run -n -c 'echo started; sleep 600'");
    line_from(job.0.stdout.as_mut(), "started");
    fleet.folder.ok("eip hub revoke a");
    fleet.folder.fails("eip --on hub:a info", 2, "has revoked it");
    line_from(job.0.stderr.as_mut(), "revoked");
    fleet.until("grep 401 a.log");
    fleet.kill();
    fleet.start_again();
    assert!(fleet.get("/", &fleet.folder.ok("cat a.token")).contains(" 401 "));
}

#[test]
fn a_new_token_shuts_the_old_one_out_and_costs_no_job() {
    let mut fleet = Fleet::new("");
    let _old = fleet.admit("a", "--label k=v");
    fleet.folder.ok("eip --on hub:a run -d sleep 600; cp a.token old; eip hub token a > a.token");
    assert!(fleet.get("/", &fleet.folder.ok("cat old")).contains(" 401 "));
    fleet.kill();
    fleet.start_again();
    fleet.folder.ok("eip --on hub:a ps | grep -c running");

    fleet.folder.ok("mv a.token kept; eip hub token a > next; mkdir new; cp kept a.token");
    let dial =
        format!("env -C new envd dial ws://{} --token-file ../next --device-id a", fleet.address);
    let _new = fleet.folder.start(&dial);
    fleet.until("eip --on hub:a run pwd 2> /dev/null | grep /new");
    assert_eq!(fleet.listed("a")["labels"], json!({ "k": "v" }));
}

#[test]
fn from_elsewhere_it_takes_tls_and_an_operators_token() {
    let folder = Desk::new();
    folder.fails("eip hub serve --listen 0.0.0.0:0", 2, "in the clear");
    let identity = rcgen::generate_simple_self_signed(["127.20.0.1".to_owned()]).unwrap();
    std::fs::write(folder.join("cert.pem"), identity.cert.pem()).unwrap();
    std::fs::write(folder.join("key.pem"), identity.signing_key.serialize_pem()).unwrap();
    let Fleet { folder, address, hub: _hub, .. } =
        &Fleet::in_folder(folder, "--tls-cert cert.pem --tls-key key.pem");
    folder.ok("eip hub token --operator noor > noor; eip hub list --operators | grep -x noor");
    let far = format!("XDG_STATE_HOME=$PWD/far EIP_HUB=https://{address} eip");
    let eip = format!("{far} --ca-file cert.pem --token-file");
    folder.ok(&format!("{eip} noor hub token a > a.token"));
    let dial = "--token-file a.token --device-id a --ca-file cert.pem";
    let _a = folder.start(&format!("envd dial wss://{address} {dial}"));
    assert_eq!(folder.ok(&format!("{eip} noor --on hub:a run echo far")), "far\n");
    assert_eq!(folder.ok("eip --on hub:a run echo near"), "near\n");

    for action in ["--on hub:a info", "hub list", "hub token b", "hub revoke a", "hub run true"] {
        folder.fails(&format!("{eip} a.token {action}"), 2, "gives no right to operate");
    }
    folder.fails(&format!("{far} --token-file noor --on hub:a info"), 2, "--ca-file");
    folder.fails(&format!("{far} --ca-file cert.pem hub list"), 2, "needs a token");
    folder.fails(&format!("{eip} noor hub token --operator spare"), 2, "only on the hub's machine");
    folder.fails(&format!("envd dial ws://{address} {dial}"), 1, "426");
    folder.fails(
        &format!("envd dial wss://{address} --token-file noor --ca-file cert.pem"),
        1,
        "401",
    );

    let mut job =
        folder.start(&format!("env {eip} noor --on hub:a run -n -c 'echo started; sleep 600'"));
    line_from(job.0.stdout.as_mut(), "started");
    folder.ok("eip hub revoke --operator noor");
    line_from(job.0.stderr.as_mut(), "wrong or revoked");
}

#[test]
fn a_command_runs_on_those_that_are_chosen_with_a_result_for_each() {
    let fleet = Fleet::new("");
    let _all = [("a", "web"), ("b", "web"), ("c", "db")]
        .map(|(name, role)| fleet.admit(name, &format!("--label role={role}")));
    let folder = &fleet.folder;
    folder.ok("for name in a b c; do eip --on hub:$name info; done");
    let said =
        folder.ok("eip --var A=1 hub run --label role=web -e B=2 -c 'echo $A$B ${PWD##*/}' | sort");
    assert_eq!(said, "a [exit code 0]\na: 12 a\nb [exit code 0]\nb: 12 b\n");

    folder.ok("touch a/x c/x; eip hub token never --label role=web > /dev/null; eip hub label c");
    let (code, stdout, stderr) = folder.run("eip --json --start-timeout 1 hub run -- ls x | sort");
    assert!(code == 1 && stderr.contains("it failed on 2 of 4: b, never"), "{stderr}");
    let [a, b, c, never] = &lines(&stdout)[..] else { panic!("{stdout}") };
    assert_eq!(
        [&a["stdout"], &b["exit_code"], &c["exit_code"]],
        [&json!("x\n"), &json!(2), &json!(0)]
    );
    assert!(never["error"].as_str().unwrap().contains("not started: never is not connected"));
    folder.fails("eip hub run --label role=db true", 2, "no Device is chosen");

    folder.ok("eip hub label c role=flood");
    let (_, stdout, stderr) = folder.run("eip hub run --label role=flood seq 1000000 | tail -2");
    assert!(stdout == "c: 1000000\nc [exit code 0]\n" && stderr.contains("left out"), "{stderr}");
    folder.ok("eip hub run --label role=flood -c 'echo $$ > pid; sleep 600' & until [ -s c/pid ]; do sleep 0.05; done
        kill $!; wait $! || true; [ ! -e /proc/$(cat c/pid) ]");
}

#[test]
fn it_has_a_health_check_a_log_metrics_and_an_audit_trail() {
    let mut fleet = Fleet::new("--audit-log audit");
    let (_a, folder) = (fleet.admit("a", ""), &fleet.folder);
    let token = folder.ok("eip hub token --operator noor | tee noor");
    folder.ok(&format!(
        "envd health {0}; eip --hub ws://{0} --token-file noor --on hub:a run -e KEY=secret-value touch x",
        fleet.address
    ));
    assert!(fleet.get("/metrics", "none").contains(" 401 "));
    let page = fleet.get("/behind/a/proxy/metrics", &token);
    for line in [
        "eip_hub_devices{presence=\"connected\"} 1\n",
        "eip_hub_device_connected{device=\"a\"} 1\n",
        "# TYPE eip_hub_refusals_total counter\neip_hub_refusals_total 1\n",
    ] {
        assert!(page.contains(line), "{line} is not in {page}");
    }
    folder.ok(&format!("kill {}", fleet.hub.0.id()));
    assert!(fleet.hub.0.wait().unwrap().success());

    let [log, audit] = ["hub.log", "audit"].map(|name| fleet.folder.ok(&format!("cat {name}")));
    assert!(lines(&log).iter().any(|line| line["device"] == "a" && line["level"] == "INFO"));
    let told = |line: Value| json!([line["token"], line["device"], line["argv"], line["outcome"]]);
    let told: Vec<_> = lines(&audit).into_iter().map(told).collect();
    for line in [
        json!([null, "a", null, "done"]),
        json!([null, "a", null, "connected"]),
        json!(["noor", "a", ["touch", "x"], "requested"]),
        json!(["noor", "a", ["touch", "x"], "started"]),
        json!([null, null, null, "refused"]),
    ] {
        assert!(told.contains(&line), "{line} is not in {audit}");
    }
    assert!(
        [log, audit].iter().all(|it| !it.contains("secret-value") && !it.contains(token.trim()))
    );
}

#[test]
fn nothing_is_done_unrecorded() {
    let folder = Desk::new();
    folder.ok("mkdir logs");
    let fleet = Fleet::in_folder(folder, "--audit-log logs/audit");
    let _a = fleet.admit("a", "");
    fleet.folder.ok("eip --on hub:a info; rm -r logs");
    fleet.folder.fails("eip hub token b", 2, "audit log");
    let (code, _, complaint) = fleet.folder.run("eip --on hub:a run touch x");
    assert!(code != 0 && complaint.contains("audit log") && !fleet.folder.join("a/x").exists());
    fleet.folder.ok("eip hub revoke a");
}

#[test]
fn a_hub_that_is_killed_loses_no_record_no_job_and_no_copy() {
    let mut fleet = Fleet::new("");
    let _a = fleet.admit("a", "--label k=v");
    fleet.folder.ok("mkfifo a/gate; head -c 12000000 /dev/urandom | tee blob > a/down");
    let script = "echo >> ran; echo before; cat gate; exit 7";
    let mut job = fleet.folder.start(&format!("eip --on hub:a run -n -c '{script}'"));
    let mut printed = BufReader::new(job.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(printed.next().unwrap(), "before");
    let (blob, mut came) = (std::fs::read(fleet.folder.join("blob")).unwrap(), vec![0; 12_000_000]);
    let mut download = fleet.folder.start("eip --on hub:a cat down");
    let mut upload = fleet.folder.script("exec eip --on hub:a cp - :up");
    let mut upload = Running(upload.stdin(Stdio::piped()).spawn().unwrap());
    for (sent, came) in blob.chunks(4_000_000).zip(came.chunks_mut(4_000_000)) {
        upload.0.stdin.as_mut().unwrap().write_all(sent).unwrap();
        download.0.stdout.as_mut().unwrap().read_exact(came).unwrap();
        fleet.until("grep version 'my state/eip/hub/sightings.json' 2> /dev/null");
        fleet.kill();
        let device = fleet.listed("a");
        assert!(device["labels"]["k"] == "v" && device["last_seen"].is_string(), "{device}");
        fleet.start_again();
    }
    fleet.folder.ok("echo after > a/gate");
    assert_eq!(
        (printed.collect::<String>(), job.0.wait().unwrap().code()),
        ("after".into(), Some(7))
    );
    assert!(
        upload.0.wait().unwrap().success() && download.0.wait().unwrap().success() && came == blob
    );
    assert_eq!(fleet.folder.ok("cmp blob a/up; wc -l < a/ran"), "1\n");
}

#[test]
fn records_have_a_format_and_a_damaged_one_keeps_no_other_out() {
    let folder = Desk::new();
    let long =
        format!("export XDG_STATE_HOME=$PWD/{}; at=$XDG_STATE_HOME/eip/hub", "long".repeat(30));
    let ok = |script: &str| folder.ok(&format!("{long}; {script}"));
    ok("for name in a b c d; do eip hub token $name & done; wait");
    let record: Value = ok("cat $at/devices/a.json").parse().unwrap();
    assert_eq!((&record["hub_version"], &*ok("stat -c %a $at")), (&json!(1), "700\n"));
    ok(r"echo '{' > $at/devices/b.json; sed -i 's/^/\xef\xbb\xbf/; s/$/\r/' $at/devices/c.json");
    let served = ok("eip hub serve --listen 127.20.0.1:0 > said 2> log & trap 'kill $!' EXIT
        until [ -s said ]; do sleep 0.05; done; eip hub list | cut -c1; until grep -c b.json log > /dev/null; do :; done");
    assert_eq!(served, "D\na\nc\nd\n");
    ok("sed -i 's/\"hub_version\":1/\"hub_version\":2/' $at/devices/a.json");
    folder.fails(&format!("{long}; eip hub list"), 2, "has format 2");
}

#[test]
fn a_copied_machine_is_named_and_never_displaces_the_first() {
    let mut fleet = Fleet::new("--audit-log audit");
    let first = fleet.admit("a", "");
    fleet.folder.ok("eip --on hub:a run -d sleep 600");
    let _copy = fleet.dial("a", "copy");
    fleet.until("eip hub list | grep -c 'a copy waits, from 127.'");
    fleet.until(r#"grep -s '"had_copy":true' 'my state/eip/hub/sightings.json'"#);

    // After a restart, the copy is the first to dial.
    fleet.folder.ok(&format!("kill -STOP {}", first.0.id()));
    fleet.kill();
    fleet.start_again();
    fleet.until("[ $(grep -c 'connected to the host' copy.log) = 2 ]");
    fleet.folder.ok(&format!("kill -CONT {}", first.0.id()));
    fleet.until("eip hub list | grep -c 'a copy waits'");
    fleet.folder.ok("eip --on hub:a ps | grep -c running; grep 'another daemon has' hub.log");
    let outcomes = lines(&fleet.folder.ok("grep -v method audit"));
    let outcomes: Vec<_> = outcomes.iter().map(|line| line["outcome"].as_str().unwrap()).collect();
    assert_eq!(outcomes, ["connected", "copy", "connected", "copy"]);
}

#[test]
fn pairing_admits_a_daemon_with_no_token_copied() {
    let mut fleet = Fleet::new("");
    let connect = format!("envd connect http://{}/a/prefix --state-dir kept", fleet.address);
    let pair = |fleet: &Fleet, flags: &str| {
        let mut envd = fleet.folder.start(&format!("{connect} {flags}"));
        let code = line_from(envd.0.stderr.as_mut(), "code ")[5..].to_owned();
        (envd, code)
    };
    let (envd, code) = pair(&fleet, "--name laptop --host work");
    assert_eq!(fleet.folder.ok("eip --json hub list"), "");
    fleet.folder.fails("eip hub approve 0000-0000", 2, "no daemon waits");
    fleet.kill();
    fleet.start_again();
    fleet
        .until(&format!("eip hub approve {} --label k=v > name 2> /dev/null", code.to_lowercase()));
    assert_eq!(fleet.folder.ok("eip --on hub:laptop cat name"), "laptop\n");
    assert_ne!(fleet.folder.run("eip --on hub:laptop run touch ran").0, 0);
    let credential = fleet.folder.join("kept/instances/default/hosts/work/credential");
    assert_eq!(credential.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    drop(envd);

    fleet.until("eip hub list | grep -c expected");
    let envd = fleet.folder.start("envd connect work --state-dir kept --full-control");
    assert_eq!(fleet.folder.ok("eip --on hub:laptop run echo again"), "again\n");
    let (_other, code) = pair(&fleet, "--name laptop --instance other");
    fleet.folder.fails(&format!("eip hub approve {code}"), 2, "the name laptop is taken");
    fleet.folder.ok(&format!("eip hub approve {code} --name spare; eip --on hub:spare ls"));
    let (_same_id, code) = pair(&fleet, "--host again");
    fleet.folder.fails(&format!("eip hub approve {code} --name x"), 2, "eip hub revoke laptop");

    drop(envd);
    fleet.folder.ok("eip hub revoke laptop");
    for (arguments, complaint) in [
        ("work", "401"),
        ("nowhere", "no host is saved as nowhere"),
        ("http://127.0.0.1:1 --host work", "another host is saved as work"),
        ("http://example.invalid", "http://… on loopback"),
    ] {
        fleet.folder.fails(&format!("envd connect {arguments} --state-dir kept"), 1, complaint);
    }
}
