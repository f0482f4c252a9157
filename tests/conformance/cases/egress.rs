//! A Session's policy and secrets. No case makes a connection.

use super::prelude::*;

cases! {
    "EGR-1" a_session_needs_a_policy_and_shows_it,
    "EGR-2" a_policy_is_exact_and_public,
    "EGR-3" a_command_has_the_sentinel_and_cannot_change_it,
    "EGR-4" an_update_is_whole_and_counted,
    "EGR-5" a_sentinel_outlasts_a_new_value_and_not_a_removal,
}

const UPDATE: &str = "egress.update";
const VALUE: &str = "not-for-commands";

fn hosts(names: &[&str]) -> Value {
    json!({ "mode": "allowlist", "hosts": names })
}

fn secret(more: Value) -> Value {
    with(json!({ "env": "KEY", "value": VALUE, "inject_hosts": ["a.test"] }), more)
}

/// Its Session may reach two hosts, and has one secret.
fn opened(lab: &Lab) -> Check<Host> {
    let mut host = lab.controlled()?;
    let policy =
        json!({ "destinations": hosts(&["B.test", "a.test"]), "secrets": [secret(json!({}))] });
    let opening = with(host.opening(), json!({ "egress": policy }));
    host.descriptor = host.ok("session.open", opening)?["descriptor"].take();
    host.session = text(&host.descriptor["session_id"]);
    host.ok("environment.readiness", json!({})).map(|_| host)
}

fn sentinel(described: &Value) -> String {
    text(&described["egress"]["secrets"][0]["sentinel"])
}

fn a_session_needs_a_policy_and_shows_it(lab: &Lab) -> Check {
    let mut host = opened(lab)?;
    let policy = json!({ "revision": 1, "destinations": hosts(&["a.test", "b.test"]), "secrets": [{ "env": "KEY" }] });
    host.fit(
        &host.descriptor,
        json!({ "boundary": { "egress": "controlled" }, "egress": policy }),
    )?;
    host.fails("session.open", host.opening(), "invalid_params").map(drop)
}

fn a_policy_is_exact_and_public(lab: &Lab) -> Check {
    let mut host = lab.controlled()?;
    let lists = ["*.a.test", "10.0.0.1", "127.0.0.1", "::1"]
        .map(|it| json!({ "destinations": hosts(&[it]) }));
    let secrets = [
        json!({ "value": "two\nlines" }),
        json!({ "env": "PATH" }),
        json!({ "env": "SSL_CERT_FILE" }),
        json!({ "inject_hosts": ["b.test"] }),
    ];
    let secrets =
        secrets.map(|it| json!({ "destinations": hosts(&["a.test"]), "secrets": [secret(it)] }));
    lists.into_iter().chain(secrets).try_for_each(|policy| {
        let opening = with(host.opening(), json!({ "egress": policy }));
        host.fails("session.open", opening, "invalid_params").map(drop)
    })
}

fn a_command_has_the_sentinel_and_cannot_change_it(lab: &Lab) -> Check {
    let mut host = opened(lab)?;
    let seen = host.sh("env")? + &host.descriptor.to_string();
    host.that(!seen.contains(VALUE), "no secret's value", "the value")?;
    host.prints(host.script("echo $KEY"), &format!("{}\n", sentinel(&host.descriptor)))?;
    for name in ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"] {
        host.sh(&format!("grep -q CERTIFICATE \"${name}\""))?;
    }
    for change in [json!({ "set": { "KEY": "own" } }), json!({ "unset": ["SSL_CERT_FILE"] })] {
        let params = host.script_with("true", json!({ "environment": change }));
        host.fails("shell.exec", params, "invalid_params")?;
    }
    Ok(())
}

fn an_update_is_whole_and_counted(lab: &Lab) -> Check {
    let mut host = opened(lab)?;
    let stranding = json!({ "expected_revision": 1, "destinations": hosts(&["b.test"]) });
    host.fails(UPDATE, stranding, "invalid_params")?;
    let same = json!({ "revision": 2, "destinations": hosts(&["a.test", "b.test"]) });
    host.gives(UPDATE, json!({ "expected_revision": 1 }), json!({ "egress": same }))?;
    host.fails(UPDATE, json!({ "expected_revision": 1 }), "conflict")?;
    let public = json!({ "mode": "public" });
    host.ok(UPDATE, json!({ "expected_revision": 2, "destinations": public }))?;
    let now = json!({ "descriptor": { "egress": { "revision": 3, "destinations": public } } });
    host.gives("environment.describe", json!({}), now).map(drop)
}

fn a_sentinel_outlasts_a_new_value_and_not_a_removal(lab: &Lab) -> Check {
    let mut host = opened(lab)?;
    let first = sentinel(&host.descriptor);
    let set = |revision| json!({ "expected_revision": revision, "set_secrets": [secret(json!({ "value": "next" }))] });
    host.fails(UPDATE, with(set(1), json!({ "remove_secrets": ["KEY"] })), "invalid_params")?;
    let kept = sentinel(&host.ok(UPDATE, set(1))?);
    host.that(kept == first, &first, &kept)?;
    host.ok(UPDATE, json!({ "expected_revision": 2, "remove_secrets": ["KEY", "UNKNOWN"] }))?;
    host.prints(host.script("echo ${KEY-none}"), "none\n")?;
    let second = sentinel(&host.ok(UPDATE, set(3))?);
    host.that(second != first, "a new sentinel", &second)?;
    host.prints(host.script("echo $KEY"), &format!("{second}\n"))
}
