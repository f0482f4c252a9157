//! Stored output, and its limits.

use serde_json::{Value, json};

use crate::rig::*;

fn read_all(host: &mut Host, stream: &Value) -> Vec<u8> {
    let mut all = Vec::new();
    while all.len() as u64 != stream["retained_bytes"] {
        let page = host.ok(
            "output.read",
            json!({ "reference": stream["reference"], "start_offset": all.len() }),
        );
        all.extend(bytes(&page["data"]));
        assert_eq!((&page["next_offset"], &page["output"]), (&json!(all.len()), stream));
    }
    all
}

fn first_page(stream: &Value) -> Value {
    json!({ "reference": stream["reference"], "start_offset": 0 })
}

#[test]
fn large_binary_output_comes_back_whole() {
    let mut host = session();
    let output = host.ok("shell.exec", script("head -c 3000001 /dev/urandom | tee copy; echo aside >&2"))["output"].take();
    let expected = std::fs::read(host.local("copy")).unwrap();
    assert!(read_all(&mut host, &output["stdout"]) == expected);
    assert_eq!(bytes(&output["stdout"]["preview"]), expected[..16 << 10]);
    assert_eq!(preview(&output["stderr"]), "aside\n");
}

#[test]
fn one_byte_over_the_cap_ends_the_command() {
    for cap in [1000, 200_000] {
        let mut host = session_with(json!({ "max_output_bytes_per_stream": cap }));
        let exact = host.ok("shell.exec", script(&format!("head -c {cap} /dev/zero")));
        assert_eq!(exact["output"]["stdout"]["content_complete"], true);
        let over = host.fails(
            "shell.exec",
            script(&format!("head -c {} /dev/zero", cap + 1)),
            "output_limit_exceeded",
        );
        assert_eq!(
            [&over["produced_bytes"], &over["process_status"]["termination_reason"]],
            [&json!(cap + 1), &json!("output_limit")]
        );
        let flood = host.fails("shell.exec", script("yes"), "output_limit_exceeded");
        assert!(read_all(&mut host, &flood["output"]["stdout"]) == b"y\n".repeat(cap / 2));
    }
}

#[test]
fn a_read_waits_for_bytes_and_running_out_of_time_is_an_empty_page() {
    let mut host = session();
    let process = host.start("cat");
    let read = first_page(&process["output"]["stdout"]);
    for waits in
        [json!({ "wait_ms": 1 }), json!({ "wait_ms": u64::MAX, "context": { "timeout_ms": 1 } })]
    {
        assert_eq!(host.ok("output.read", with(read.clone(), waits))["next_offset"], 0);
    }
    host.fails("output.read", with(read.clone(), json!({ "start_offset": 1 })), "invalid_params");
    let waiting = host.send("output.read", with(read, json!({ "wait_ms": u64::MAX })));
    host.ok("process.write_stdin", json!({ "handle": process["handle"], "data": data("now") }));
    let page = host.reply(&waiting)["result"].take();
    assert_eq!(
        (bytes(&page["data"]), &page["output"]["content_complete"]),
        (b"now".into(), &json!(false))
    );
}

#[test]
fn release_goes_from_the_handle_to_each_stream() {
    let mut host = session();
    let process = host.start("cat");
    let handle = json!({ "handle": process["handle"] });
    let stdout = json!({ "reference": process["output"]["stdout"]["reference"] });
    host.fails("process.release", handle.clone(), "conflict");
    host.ok("process.kill", handle.clone());
    host.fails("output.release", stdout.clone(), "conflict");
    host.ok("process.release", handle.clone());
    host.fails("process.inspect", handle, "not_found_or_denied");
    host.ok("output.release", stdout);
    host.fails("output.read", first_page(&process["output"]["stdout"]), "invalid_handle");
    host.ok("output.read", first_page(&process["output"]["stderr"]));
}

#[test]
fn a_full_spool_evicts_only_the_least_recently_used_finished_output() {
    let mut host = session_with(json!({ "max_spool_bytes": 350 }));
    let live = host.start("printf %100s; cat");
    host.first_output(&live);
    let fill = |host: &mut Host| {
        first_page(&host.ok("shell.exec", script("printf %100s"))["output"]["stdout"])
    };
    let (read_again, neglected) = (fill(&mut host), fill(&mut host));
    host.ok("output.read", read_again.clone());
    fill(&mut host);
    host.fails("output.read", neglected, "invalid_handle");
    host.ok("output.read", read_again);
    assert_eq!(host.first_output(&live).len(), 100);
}

#[test]
fn a_sibling_that_never_releases_starves_nobody() {
    let mut host =
        session_with(json!({ "max_device_spool_objects": 4, "max_device_operation_records": 2 }));
    for _ in 0..3 {
        host.sh(":");
        host.sh(":");
        host.open_session();
    }
}

#[test]
fn a_command_that_clears_the_spool_away_loses_only_what_was_in_it() {
    let mut host = session();
    let before = host.start("printf %100000s");
    let stdout = host.finish(&before)["output"]["stdout"].take();
    host.sh("rm -r ../runtime");
    assert_eq!(host.finish(&before)["status"]["exit_code"], 0);
    host.fails("output.read", first_page(&stdout), "provider_unavailable");
    let after = host.ok("shell.exec", script("printf %100000s"));
    assert_eq!(read_all(&mut host, &after["output"]["stdout"]).len(), 100_000);
}
