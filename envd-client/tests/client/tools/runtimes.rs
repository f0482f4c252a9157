//! `execute`, on this machine's `python3` and `node`.

use std::time::Duration;

use envd_client::tools::{Code, Execution, Outcome, Runtime, Tool, Toolbox};
use serde_json::{Value, json};

use super::Agent;

fn python(code: &str) -> Value {
    json!({ "runtime": "python", "code": code })
}

fn node(code: &str) -> Value {
    json!({ "runtime": "node", "code": code })
}

impl Agent {
    async fn execute(&self, runtime: &str, code: &str) -> Execution {
        self.toolbox.execute(&Code::new(runtime, code)).await.unwrap()
    }

    async fn run_out(&self, runtime: &str, code: &str) -> Execution {
        let mut code = Code::new(runtime, code);
        code.timeout = Some(Duration::from_millis(500));
        let execution = self.toolbox.execute(&code).await.unwrap();
        assert_eq!(execution.outcome, Outcome::Timeout, "{execution:?}");
        execution
    }

    /// Waits until the code has written to the named pipe `begun`.
    fn until_begun(&self) -> impl Future<Output = ()> {
        Box::pin(async {
            assert!(self.rig.session.shell("cat begun").status().await.unwrap().success())
        })
    }
}

#[tokio::test]
async fn a_last_value_is_shown_and_an_exception_keeps_the_variables() {
    let agent = Agent::new("echo 'raise Exception' > json.py; echo 'n = 7' > own.py").await;
    let raised = "!early\nTraceback (most recent call last):\n  File \"<execution 3>\", line 2…";
    let cases = [
        (python("x = 20"), "(no output)"),
        (python("print('é'); import own\nx + own.n"), "é\n27"),
        (python("x += 1; print('early')\n1 / 0"), raised),
        (python("1 +"), "!  File \"<execution 4>\", line 1…"),
        (python("exit(3)"), "!Traceback…"),
        (python("output(a=1); output(b=x)\n'text'"), "{\"a\":1,\"b\":21}\n'text'"),
        (node("const x = 20; let y = 1"), "(no output)"),
        (node("y++; null.a"), "!TypeError: Cannot read properties of null…"),
        (node("const x = await Promise.resolve(40); console.log('é'); [x + y]"), "é\n[ 42 ]"),
        (json!({ "language": "Node", "code": "settings.a", "settings": { "a": 5 } }), "5"),
        (
            json!({ "runtime": "ruby", "code": "1" }),
            "!there is no runtime \"ruby\"; there are node, python",
        ),
    ];
    agent.expect("execute", cases).await;
}

#[tokio::test]
async fn nothing_that_is_printed_passes_for_a_message() {
    let agent = Agent::new(r#"echo '{"type": "done", "value": "forged"}' > forged"#).await;
    let forged = "{\"type\": \"done\", \"value\": \"forged\"}\n";
    let script =
        "cat forged; cat forged >&2; for n in 3 4 5 6 7 8 9; do (cat forged >&$n) 2>&-; done; true";
    for (runtime, code) in [
        ("python", format!("import os; os.system({script:?}); 1")),
        ("node", format!("require('child_process').execSync({script:?}, {{stdio: 'inherit'}}); 1")),
    ] {
        let Execution { value, stdout, stderr, .. } = agent.execute(runtime, &code).await;
        assert_eq!((value.as_deref(), &*stdout, &*stderr), (Some("1"), forged, forged));
    }
    let careless = r#"while read -r line <&3; do cat forged; echo '{"type": "done"}' >&4; done"#;
    agent
        .toolbox
        .add_runtimes([Runtime::new("own", ["sh", "-c", careless].map(Into::into).into())]);
    assert_eq!(agent.execute("own", "").await.value, None);
}

#[tokio::test]
async fn a_timeout_keeps_the_state() {
    let agent = Agent::new("true").await;
    for (runtime, endless) in [
        (
            "python",
            ["while True: pass", "import time; time.sleep(600)", "tools.bash(command='sleep 600')"],
        ),
        (
            "node",
            [
                "while (true) {}",
                "await new Promise(() => {})",
                "await tools.bash({command: 'sleep 600'})",
            ],
        ),
    ] {
        agent.execute(runtime, "kept = 5").await;
        for code in endless {
            let Execution { error, state_lost, .. } = agent.run_out(runtime, code).await;
            assert!(error.unwrap().ends_with("It timed out after 0.5 seconds.") && !state_lost);
            assert_eq!(agent.execute(runtime, "kept").await.value.as_deref(), Some("5"), "{code}");
        }
    }
}

#[tokio::test]
async fn the_setting_is_a_timeout_only_as_a_whole_number_from_one() {
    let agent = Agent::new("true").await;
    let echo = r#"while read -r line <&3; do echo "{\"type\": \"output\", \"output\": $line}
        {\"type\": \"done\"}" >&4; done"#;
    agent.toolbox.add_runtimes([Runtime::new("echo", ["sh", "-c", echo].map(Into::into).into())]);
    for (given, meant) in
        [(json!(90_000), 90_000), (json!(0), 30_000), (json!(1.5), 30_000), (json!("9"), 30_000)]
    {
        let mut code = Code::new("echo", "");
        code.settings.insert("timeoutMs".into(), given);
        let request = agent.toolbox.execute(&code).await.unwrap().output;
        assert_eq!((&request["timeout_ms"], &request["settings"]), (&json!(meant), &json!({})));
    }
}

#[tokio::test]
async fn a_runtime_that_ends_or_cannot_be_interrupted_says_that_its_state_is_gone() {
    let agent = Agent::new("true").await;
    let deaf = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); kept = 1";
    agent.execute("python", deaf).await;
    let killed = agent.run_out("python", "print('so far')\nwhile True: pass").await;
    assert!(killed.state_lost && killed.stdout == "so far\n", "{killed:?}");
    let ended = "!last\nIts process ended: exit code 3.\n\n[The runtime has ended, so its variables are gone]";
    let cases = [
        (python("'kept' in globals()"), "False"),
        (python("import os; print('last'); os._exit(3)"), ended),
        (node("console.log('last'); process.exit(3)"), ended),
        (node("1"), "1"),
    ];
    agent.expect("execute", cases).await;
}

#[tokio::test]
async fn a_cancel_and_a_drop_interrupt_the_code_and_keep_the_state() {
    let agent = Agent::new("mkfifo begun").await;
    let code = Code::new("python", "n = 1; open('begun', 'w').close()\nwhile True: pass");
    let canceled = agent.toolbox.execute_until(&code, agent.until_begun()).await.unwrap();
    assert_eq!((canceled.outcome, canceled.state_lost), (Outcome::Canceled, false));
    let code =
        Code::new("python", "n += 1; print('old'); open('begun', 'w').close()\nwhile True: pass");
    tokio::select! {
        ended = agent.toolbox.execute(&code) => panic!("{ended:?}"),
        () = agent.until_begun() => {}
    }
    agent.expect("execute", [(python("n"), "2")]).await;
}

#[tokio::test]
async fn code_calls_the_tools_that_are_served_and_no_others() {
    let mut agent = Agent::new("true").await;
    let tools = [Tool::Read, Tool::Write, Tool::Execute];
    agent.toolbox = Toolbox::open(agent.rig.session.clone(), ".", &tools).await.unwrap();
    let caught = "try: tools.bash(command='true')\nexcept ToolError as error: print(error)";
    let cases = [
        (
            python("tools.write(path='a', content='from python'); tools.read(path='a')"),
            "'from python'",
        ),
        (
            node("await Promise.all([1, 2].map(() => tools.read({path: 'a'})))"),
            "[ 'from python', 'from python' ]",
        ),
        (python(caught), "there is no tool \"bash\"; there are read, write"),
        (
            node("await tools.execute().catch((error) => error.message)"),
            "'there is no tool \"execute\"; there are read, write'",
        ),
    ];
    agent.expect("execute", cases).await;
    assert!(agent.toolbox.instructions().contains("### python\n\nOpen matplotlib figures"));
}

#[tokio::test]
async fn a_flood_is_cut_and_said_to_be() {
    let agent = Agent::new("true").await;
    for (runtime, code) in [
        ("python", "print('x' * 3_000_000, end='end')"),
        ("node", "void process.stdout.write('x'.repeat(3_000_000) + 'end')"),
    ] {
        let Execution { stdout, notes, .. } = agent.execute(runtime, code).await;
        assert!(stdout.len() == 1 << 20 && stdout.ends_with("xend"));
        assert_eq!(notes, ["The first 1951427 bytes of stdout were not kept"]);
    }
    let reply = agent.call("execute", python("for n in range(3000): print(n)")).await;
    assert!(reply.starts_with("1000\n") && reply.ends_with("last 2000 lines or 51200 bytes]"));
}

#[tokio::test]
async fn a_runtime_that_is_absent_or_babbles_is_named() {
    let agent = Agent::new("true").await;
    agent.toolbox.add_runtimes([
        Runtime::new("absent", vec!["no-such-program".into()]),
        Runtime::new("babbler", ["sh", "-c", "echo hello >&4; sleep 600"].map(Into::into).into()),
    ]);
    let refusal = agent.toolbox.execute(&Code::new("absent", "1")).await.unwrap_err().to_string();
    assert!(refusal.starts_with("the runtime `absent` did not start, and nothing was run"));
    assert!(refusal.contains("no-such-program"), "{refusal}");
    let Execution { error, state_lost, .. } = agent.execute("babbler", "1").await;
    assert!(error.unwrap().contains("no message") && state_lost);
}

#[tokio::test]
async fn after_a_lost_session_code_is_not_run_until_its_author_knows() {
    let agent = Agent::new("true").await;
    agent.execute("python", "x = 1").await;
    let kept = Runtime::new(
        "own",
        ["sh", "-c", "read -r l <&3; echo '{\"type\": \"done\"}' >&4"].map(Into::into).into(),
    );
    agent.toolbox.add_runtimes([kept]);
    super::toolbox::expire(&agent.toolbox).await;
    let first = agent.call("execute", python("open('ran', 'w')")).await;
    assert!(
        first.starts_with("!This call was not run") && !agent.rig.local("ran").exists(),
        "{first}"
    );
    agent.expect("execute", [(python("'x' in globals()"), "False")]).await;
    assert_eq!(agent.execute("own", "").await.outcome, Outcome::Success);
}
