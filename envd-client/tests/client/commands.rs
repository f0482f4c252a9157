use std::time::Duration;

use eip_envd::Config;
use envd_client::{Error, ErrorType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::*;

#[tokio::test]
async fn input_and_output_stream_over_every_carrier() {
    for carrier in CARRIERS {
        let (rig, input) = (Rig::new(carrier).await, noise(3 << 20));
        let mut child = rig.session.shell("tee /dev/stderr").pipe_stdin().spawn().await.unwrap();
        child.stdin.as_mut().unwrap().write_all(&input).await.unwrap();
        let output = child.wait_with_output().await.unwrap();
        assert!(
            output.status.success() && output.stdout == input && output.stderr == input,
            "{carrier:?}"
        );
        assert!(
            rig.session.command("cat").input(input.clone()).output().await.unwrap().stdout == input
        );
    }
}

#[tokio::test]
async fn the_builder_sets_directory_environment_and_timeout() {
    let rig = Rig::new(Carrier::Pipe).await;
    rig.session.shell("mkdir sub; ln -s /bin/sh sub/shell").status().await.unwrap();
    let mut command = rig.session.command("./shell");
    command
        .args(["-c", "echo ${PWD##*/} $A ${HOME-none}"])
        .current_dir("sub")
        .env("A", "a b")
        .env_remove("HOME");
    assert_eq!(command.output().await.unwrap().stdout, b"sub a b none\n");
    assert!(
        rig.session
            .shell("sleep 600")
            .timeout(Duration::from_nanos(1))
            .status()
            .await
            .unwrap()
            .timed_out()
    );
    assert_eq!(
        rig.session.command("no-such-tool").spawn().await.unwrap_err().error_type(),
        Some(ErrorType::Denied)
    );
}

#[tokio::test]
async fn a_write_to_a_command_that_has_ended_is_a_broken_pipe() {
    let rig = Rig::new(Carrier::Pipe).await;
    let mut child = rig.session.command("true").pipe_stdin().spawn().await.unwrap();
    child.wait().await.unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(b"late").await.unwrap();
    assert_eq!(stdin.flush().await.unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
    child.release().await.unwrap();
}

#[tokio::test]
async fn dropped_output_is_an_error_after_what_was_kept() {
    let rig = Rig::with(
        Carrier::Pipe,
        Config::full_control().limit("max_output_bytes_per_stream", 10),
        Duration::ZERO,
    )
    .await;
    let (mut stdout, mut kept) =
        (rig.session.command("yes").spawn().await.unwrap().stdout(), Vec::new());
    let error = stdout.read_to_end(&mut kept).await.unwrap_err().downcast::<Error>().unwrap();
    assert!(
        matches!(error, Error::OutputTruncated { retained: 10, .. }) && kept == b"y\n".repeat(5)
    );
    assert!(stdout.read(&mut [0]).await.is_err());
}

#[tokio::test]
async fn a_command_that_nobody_can_reach_any_more_is_killed() {
    for carrier in CARRIERS {
        let (rig, tether) = (Rig::new(carrier).await, Tether::new().await);
        let mut command = rig.session.shell(tether.script());
        let death = tokio::select! {
            death = tether.started() => death,
            output = command.output() => panic!("{output:?}"),
        };
        death.await;

        let child = command.kill_on_drop(true).spawn().await.unwrap();
        let death = tether.started().await;
        assert_eq!(child.try_wait().await.unwrap(), None);
        drop(child);
        death.await;
    }
}

#[tokio::test]
async fn an_oversized_request_is_refused_before_it_can_end_the_connection() {
    let rig = Rig::with(
        Carrier::Pipe,
        Config::full_control().limit("max_request_bytes", 2000),
        Duration::ZERO,
    )
    .await;
    let refusal = rig.session.command("echo").arg("x".repeat(2000)).output().await.unwrap_err();
    assert!(refusal.to_string().contains("max_request_bytes"));
    rig.session.write("fits", "x".repeat(5000)).await.unwrap();
}

#[tokio::test]
async fn any_signal_has_its_number_and_any_number_of_arguments_is_taken() {
    let rig = Rig::new(Carrier::Pipe).await;
    let crash = rig.session.shell("ulimit -c 0; kill -SEGV $$").status().await.unwrap();
    assert_eq!((crash.signal(), &*crash.to_string()), (Some(11), "ended by signal 11 (SIGSEGV)"));
    let mut echo = rig.session.command("echo");
    assert_eq!(echo.args(["a"; 5000]).output().await.unwrap().stdout.len(), 10_000);
    let refusal = echo.arg("a".repeat(200_000)).output().await.unwrap_err();
    assert!(refusal.to_string().contains("too long for the kernel"), "{refusal}");
}

#[tokio::test]
async fn a_command_that_ran_is_never_reported_as_unreached() {
    for is_lasting in [false, true] {
        let rig = Rig::with(Carrier::Pipe, Config::full_control(), Duration::ZERO).await;
        rig.relay.go_down();
        rig.relay.cut_at("output.read");
        let error = match is_lasting {
            true => {
                rig.session.lasting_shell("a").run("seq 20000", Duration::MAX).await.unwrap_err()
            }
            false => rig.session.shell("seq 20000").output().await.unwrap_err(),
        };
        assert!(matches!(error, Error::AfterStart { has_ended: true, .. }), "{error}");
    }
}

#[tokio::test]
async fn input_may_be_larger_than_a_request_and_need_not_be_read() {
    let (rig, input) = (Rig::new(Carrier::Pipe).await, vec![b'x'; 20 << 20]);
    let counted = rig.session.shell("wc -c").input(input.clone()).output().await.unwrap();
    assert_eq!(counted.stdout, b"20971520\n");
    assert!(rig.session.command("true").input(input).status().await.unwrap().success());
}

#[tokio::test]
async fn the_end_of_the_output_comes_with_a_count_of_the_rest() {
    let rig = Rig::new(Carrier::Pipe).await;
    let mut command = rig.session.shell("seq 200000; echo no >&2");
    let output = command.keep_last(7).output().await.unwrap();
    assert_eq!((&*output.stdout, &*output.stderr), (&b"200000\n"[..], &b"no\n"[..]));
    assert_eq!(output.dropped_bytes, 1_288_895 - 7);
}

#[tokio::test]
async fn commands_wait_for_those_that_will_end_and_not_for_those_in_the_background() {
    let keys = serde_json::json!({ "full_control": true, "limits": { "max_processes": 2 } });
    let rig = Rig::with(Carrier::Pipe, Config::from_json(keys).unwrap(), Duration::ZERO).await;
    let session = rig.session.queueing();
    let echo = async |n| session.shell(format!("echo {n}")).merge_stderr().output().await;

    let outputs = futures_util::future::try_join_all((0..20).map(&echo)).await.unwrap();
    for (n, output) in outputs.iter().enumerate() {
        assert_eq!(output.stdout, format!("{n}\n").as_bytes());
    }

    let _first = session.command("cat").pipe_stdin().spawn().await.unwrap();
    let _second = session.command("cat").pipe_stdin().spawn().await.unwrap();
    for refused in futures_util::future::join_all((0..3).map(&echo)).await {
        assert_eq!(refused.unwrap_err().error_type(), Some(ErrorType::Busy));
    }
}
