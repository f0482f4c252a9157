//! The envelope, values, errors and the Device.

use eip_spec::types::*;
use eip_spec::{Call, ErrorType, Method, Scope, Timestamp};
use sha2::{Digest, Sha256};

use super::prelude::*;

cases! {
    "MSG-1" requests_that_are_sent_together_each_get_one_reply,
    "MSG-1" a_reply_may_overtake_and_each_request_gets_one,
    "MSG-2" a_reply_repeats_its_id_and_its_session,
    "MSG-2" two_sessions_may_use_one_id_at_once,
    "MSG-3" what_has_no_usable_id_is_answered_under_null,
    "MSG-4" a_bad_envelope_is_refused_under_its_id,
    "MSG-5" a_method_must_be_known_and_have_its_scope,
    "MSG-5" what_is_not_advertised_is_unsupported,
    "MSG-6" params_must_fit_the_schema_at_every_depth,
    "MSG-7" a_bad_message_costs_only_itself,
    "MSG-8" descriptors_fit_the_schema,
    "MSG-8" results_about_files_fit_the_schema,
    "MSG-8" results_about_commands_fit_the_schema,
    "MSG-9" nothing_is_larger_than_the_published_client_takes,
    "VAL-1" times_are_utc,
    "VAL-1" bytes_are_unpadded_base64,
    "VAL-1" an_integer_is_a_whole_number_of_64_bits,
    "VAL-2" a_path_is_never_repaired,
    "ERR-1" the_code_goes_with_the_type,
    "ERR-2" a_read_and_an_early_refusal_are_before_dispatch,
    "ERR-3" a_failed_mutation_carries_its_evidence,
    "ERR-4" an_error_names_its_field,
    "DEV-1" initialize_agrees_on_a_version_and_a_device,
    "DEV-2" a_restart_keeps_the_id_and_changes_the_generation,
    "DEV-3" the_descriptors_list_known_methods_once,
    "DEV-4" the_policy_digest_covers_the_boundary,
    "DEV-5" extensions_are_described_and_not_advertised,
}

fn a_reply_may_overtake_and_each_request_gets_one(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let (_, slow) = host.begin("slow", ":")?;
    let quick = host.call("environment.describe", json!({}))?;
    host.fit(&quick, json!({ "jsonrpc": "2.0", "error": null }))?;
    host.ok("operation.cancel", json!({ "target_operation_id": "slow" }))?;
    host.reply(&slow)?;
    let last = host.request("session.keepalive", json!({}));
    host.send_text(Value::Null, &last);
    let next = host.any_reply()?;
    host.same(&next["id"], &last["id"])
}

fn requests_that_are_sent_together_each_get_one_reply(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let sent: Vec<_> = (0..8).map(|_| host.send_anyway("session.keepalive", json!({}))).collect();
    for sent in &sent {
        // A daemon may have room for fewer than these, and `busy` is a reply too.
        let reply = host.reply(sent)?;
        host.fit(&reply, json!({ "jsonrpc": "2.0" }))?;
        let is_answer = reply["result"].is_object() || error_type(&reply) == "busy";
        host.that(is_answer, "a result, or busy", &reply)?;
    }
    let last = host.request("session.keepalive", json!({}));
    host.send_text(Value::Null, &last);
    let next = host.any_reply()?;
    host.same(&next["id"], &last["id"])
}

fn a_reply_repeats_its_id_and_its_session(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for id in [json!(i64::MIN), json!(0), json!(i64::MAX), json!("7"), json!("é".repeat(64))] {
        let request = with(host.request("session.keepalive", json!({})), json!({ "id": id }));
        let sent = host.send_text(id, request);
        host.answers(&sent, json!({ "eip_session": host.session, "result": { "alive": true } }))?;
    }
    Ok(())
}

fn two_sessions_may_use_one_id_at_once(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let waiting = with(
        host.request("shell.exec", host.script(": > started; sleep 600")),
        json!({ "id": "twin" }),
    );
    host.needs("shell.exec")?;
    host.send_text(Value::Null, waiting);
    host.await_file("started")?;
    host.open_session()?;
    let twin = with(host.request("environment.describe", json!({})), json!({ "id": "twin" }));
    let sent = host.send_text(json!("twin"), twin);
    host.answers(&sent, json!({ "eip_session": host.session, "error": null })).map(drop)
}

fn what_has_no_usable_id_is_answered_under_null(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let describe =
        |id: &str| format!(r#"{{"jsonrpc":"2.0",{id}"method":"device.describe","params":{{}}}}"#);
    for (message, kind) in [
        ("{".into(), "parse_error"),
        (
            describe(&format!(r#""id":1,"deep":{}{},"#, "[".repeat(200), "]".repeat(200))),
            "parse_error",
        ),
        (format!("[{}]", describe(r#""id":1,"#)), "invalid_request"),
        (describe(""), "invalid_request"),
        (describe(r#""id":1.5,"#), "invalid_request"),
        (describe(r#""id":9223372036854775808,"#), "invalid_request"),
    ] {
        let sent = host.send_text(Value::Null, message);
        host.answers(&sent, error(kind))?;
    }
    Ok(())
}

fn a_bad_envelope_is_refused_under_its_id(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for (rest, pattern) in [
        (r#""jsonrpc":"1.0","params":{}"#, error("invalid_request")),
        (r#""jsonrpc":"2.0""#, error("invalid_request")),
        (r#""jsonrpc":"2.0","params":[]"#, error("invalid_request")),
        (r#""jsonrpc":"2.0","params":{},"eip_other":1"#, error("invalid_request")),
        (r#""jsonrpc":"2.0","params":{"a":{"b":1,"b":1}}"#, error("invalid_request")),
        (r#""jsonrpc":"2.0","params":{},"trace":1"#, json!({ "error": null })),
    ] {
        let sent = host.send_text(
            json!("odd"),
            format!(r#"{{"id":"odd","method":"device.describe",{rest}}}"#),
        );
        host.answers(&sent, pattern)?;
    }
    Ok(())
}

fn a_method_must_be_known_and_have_its_scope(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for (method, session, kind) in [
        ("session.keepalive", None, "invalid_request"),
        ("device.describe", Some(host.session.clone()), "invalid_request"),
        ("no.such_method", Some(host.session.clone()), "method_not_found"),
    ] {
        let mut request =
            json!({ "jsonrpc": "2.0", "id": "scope", "method": method, "params": {} });
        if let Some(session) = session {
            request["eip_session"] = session.into();
        }
        let sent = host.send_text(json!("scope"), request);
        host.answers(&sent, error(kind))?;
    }
    Ok(())
}

fn what_is_not_advertised_is_unsupported(lab: &Lab) -> Check {
    let mut host = lab.session_with(json!({ "full_control": false })).or_else(|_| lab.session())?;
    let offers_all = host.offers("shell.exec")? && host.offers("computer.describe")?;
    skip_unless(!offers_all, "it advertises all that this case could try")?;
    for (method, params) in [("shell.exec", argv("true", &[])), ("computer.describe", json!({}))] {
        if !host.offers(method)? {
            let sent = host.send_anyway(method, params);
            host.answers(&sent, error("unsupported"))?;
        }
    }
    Ok(())
}

fn params_must_fit_the_schema_at_every_depth(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for more in [json!({ "other": 1 }), json!({ "context": { "other": 1 } })] {
        host.fails("environment.describe", more, "invalid_params")?;
    }
    host.ok("file.stat", host.at("", json!({ "context": { "timeout_ms": null } })))?;
    host.fails("file.stat", json!({}), "invalid_params")?;
    for more in [
        json!({ "other": 1 }),
        json!({ "path": { "other": 1 } }),
        json!({ "context": { "other": 1 } }),
        json!({ "follow_symlinks": "no" }),
    ] {
        host.fails("file.stat", host.at("", more), "invalid_params")?;
    }
    Ok(())
}

fn a_bad_message_costs_only_itself(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for message in ["}", "[]", "7", r#"{"id":1}"#] {
        host.send_text(Value::Null, message);
        host.any_reply()?;
        host.ok("environment.describe", json!({}))?;
    }
    Ok(())
}

/// The result must parse, and have just the keys that writing it back gives.
fn strictly<P: Call>(host: &mut Host, params: Value) -> Check<Value> {
    fn shape(value: &Value) -> Value {
        match value {
            Value::Object(fields) => {
                fields.iter().map(|(key, value)| (key, shape(value))).collect()
            }
            Value::Array(items) => items.iter().map(shape).collect(),
            _ => Value::Null,
        }
    }
    let result = host.ok(P::METHOD.name(), params)?;
    let parsed = serde_json::from_value::<P::Result>(result.clone());
    let parsed = json!(parsed.map_err(|cause| {
        host.fault(format_args!("a result that fits the schema ({cause})"), &result)
    })?);
    host.that(shape(&parsed) == shape(&result), &parsed, &result).map(|()| result)
}

fn descriptors_fit_the_schema(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    strictly::<DeviceDescribe>(&mut host, json!({}))?;
    strictly::<EnvironmentDescribe>(&mut host, json!({}))?;
    strictly::<EnvironmentReadiness>(&mut host, json!({})).map(drop)
}

fn results_about_files_fit_the_schema(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let (host, none) = (&mut host, json!({}));
    strictly::<FileWriteText>(host, host.write("f", "create", "line\n"))?;
    strictly::<FileStat>(host, host.at("f", none.clone()))?;
    strictly::<FileReadText>(host, host.page("f", none.clone()))?;
    strictly::<FileCopy>(host, host.pair("f", "g", false))?;
    strictly::<FileMove>(host, host.pair("g", "h", false))?;
    strictly::<FileMkdir>(host, host.at("d", none.clone()))?;
    strictly::<FileList>(host, host.at("", none.clone()))?;
    if host.offers("file.search")? {
        let query =
            json!({ "root": host.path(""), "query": "l", "mode": "literal", "max_line_length": 9 });
        strictly::<FileSearch>(host, query)?;
    }
    if host.offers("file.open_reader")? {
        strictly::<FileOpenReader>(host, host.at("f", none))?;
    }
    strictly::<FileRemove>(host, host.at("h", json!({ "expected_kind": "file" }))).map(drop)
}

fn results_about_commands_fit_the_schema(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let host = &mut host;
    strictly::<ShellExec>(host, host.script("echo out"))?;
    let process = strictly::<ProcessStart>(
        host,
        host.script_with("cat", json!({ "keep_stdin_open": true })),
    )?["process"]
        .take();
    strictly::<ProcessWriteStdin>(host, of(&process, json!({ "data": data("in") })))?;
    strictly::<OutputRead>(host, read(&process["output"]["stdout"], json!({ "wait_ms": 1000 })))?;
    strictly::<ProcessKill>(host, of(&process, json!({})))?;
    strictly::<ProcessRelease>(host, of(&process, json!({}))).map(drop)
}

fn nothing_is_larger_than_the_published_client_takes(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", &(0..300_000).map(|n| format!("\u{1} line {n}\n")).collect::<String>())?;
    host.ok("file.read_text", host.page("f", json!({ "line_limit": 300_000 })))?;
    if host.offers("shell.exec")? {
        let output = host.ok("shell.exec", host.script("cat f; cat f >&2"))?;
        host.read_all(&output["output"]["stdout"])?;
    }
    if host.offers("file.open_reader")? {
        let reader = host.reader("f", json!({}))?;
        host.download(&reader)?;
    }
    host.that(
        host.largest_message <= 1 << 20,
        "at most 1 MiB",
        format_args!("a message of {} bytes", host.largest_message),
    )
}

fn times_are_utc(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let time = &host.ok("file.mkdir", host.at("d", json!({})))?["receipt"]["observed_at"];
    let is_utc = serde_json::from_value::<Timestamp>(time.clone()).is_ok()
        && ["Z", "+00:00"].iter().any(|end| text(time).ends_with(end));
    host.that(is_utc, "an RFC 3339 time in UTC", time)
}

fn bytes_are_unpadded_base64(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let input = |text: &str| json!({ "initial_stdin": { "encoding": "base64", "data": text } });
    host.gives(
        "shell.exec",
        host.script_with("cat", input("+/8")),
        json!({ "output": { "stdout": { "preview": { "data": "+/8" } } } }),
    )?;
    for wrong in ["+/8=", "-_8", "+/9"] {
        host.fails("shell.exec", host.script_with("cat", input(wrong)), "invalid_params")?;
    }
    Ok(())
}

fn an_integer_is_a_whole_number_of_64_bits(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.ok("file.stat", within(u64::MAX, host.at("", json!({}))))?;
    for wrong in [json!(-1), json!(1.5), json!("1"), json!(2e19)] {
        host.fails("file.list", host.at("", json!({ "offset": wrong })), "invalid_params")?;
    }
    Ok(())
}

fn a_path_is_never_repaired(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("d/f", "")?;
    let inside = ["d/", "d//f", "d/./f", "d/../d", "d\0"].map(|name| host.spelled(name));
    for path in inside.into_iter().chain(["d".into(), String::new()]) {
        host.fails("file.stat", json!({ "path": { "path": path } }), "invalid_params")?;
    }
    Ok(())
}

fn the_code_goes_with_the_type(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "")?;
    for (method, params) in [
        ("file.stat", json!({})),
        ("file.stat", host.at("absent", json!({}))),
        ("file.read_text", host.page("", json!({}))),
        ("file.mkdir", host.at("f", json!({}))),
        ("file.close_reader", json!({ "reader": "absent" })),
        ("session.open", with(host.opening(), json!({ "protocol_version": "9.9" }))),
    ] {
        if !host.offers(method)? {
            continue;
        }
        let reply = host.call(method, params)?;
        let code = serde_json::from_value(reply["error"]["data"]["error_type"].clone())
            .map(ErrorType::code);
        host.that(
            code.is_ok_and(|code| reply["error"]["code"] == code),
            "an error whose code goes with its type",
            reply,
        )?;
    }
    Ok(())
}

fn a_read_and_an_early_refusal_are_before_dispatch(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let early = json!({ "dispatch_stage": "pre_dispatch", "receipt": null });
    host.refuses("file.stat", host.at("absent", json!({})), early.clone())?;
    host.refuses("file.mkdir", host.at("d", json!({ "parents": 1 })), early)?;
    host.has_entries("")
}

fn a_failed_mutation_carries_its_evidence(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let ids = json!({ "operation_id": "doomed", "device_id": host.device["device_id"], "session_id": host.session, "generation": host.device["generation"] });
    let evidence = json!({ "dispatch_stage": "completed", "receipt": with(ids.clone(), json!({ "outcome": "failed", "method": "file.mkdir" })) });
    host.refuses("file.mkdir", named("doomed", host.at("absent/d", json!({}))), with(ids, evidence))
        .map(drop)
}

fn an_error_names_its_field(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.refuses(
        "file.list",
        host.at("", json!({ "max_results": "9" })),
        json!({ "field": "max_results" }),
    )?;
    host.refuses("file.copy", host.pair("absent", "copy", false), json!({ "field": "source" }))
        .map(drop)
}

fn initialize_agrees_on_a_version_and_a_device(lab: &Lab) -> Check {
    let offer = with(hello(), json!({ "supported_protocol_versions": ["0.3", "99.0"] }));
    lab.connect()?.gives(
        "initialize",
        offer,
        json!({ "protocol_version": "0.3", "server": { "name": "a13n-envd" } }),
    )?;
    for terms in [
        json!({ "supported_protocol_versions": ["99.0"] }),
        json!({ "expected_device_id": "another" }),
    ] {
        lab.connect()?.fails("initialize", with(hello(), terms), "protocol_incompatible")?;
    }
    Ok(())
}

fn a_restart_keeps_the_id_and_changes_the_generation(lab: &Lab) -> Check {
    let mut host = lab.session_with(json!({}))?;
    let before = host.device.clone();
    host.restart()?;
    host.same(&host.device["device_id"], &before["device_id"])?;
    let generation = &host.device["generation"];
    host.that(
        *generation != before["generation"] && number(generation) != 0,
        "a new generation",
        generation,
    )
}

fn the_descriptors_list_known_methods_once(lab: &Lab) -> Check {
    let host = lab.session()?;
    let (device, session) = (&host.device, &host.descriptor);
    for (names, scopes) in [
        (&device["available_methods"], &[Scope::Device, Scope::Session][..]),
        (&session["available_methods"], &[Scope::Session]),
    ] {
        for name in items(names) {
            let is_known = Method::from_name(&text(name))
                .is_some_and(|method| !method.is_extension() && scopes.contains(&method.scope()));
            host.that(
                is_known && items(names).iter().filter(|other| *other == name).count() == 1,
                "methods of EIP 0.3, each once",
                name,
            )?;
        }
    }
    for name in items(&device["available_methods"]) {
        let is_a_sessions =
            Method::from_name(&text(name)).is_some_and(|it| it.scope() == Scope::Session);
        let is_listed = items(&session["available_methods"]).contains(name);
        host.that(
            is_listed == is_a_sessions,
            format_args!("that the Session lists {name} too"),
            &session["available_methods"],
        )?;
    }
    host.fit(session, json!({ "device_id": device["device_id"], "generation": device["generation"], "boundary": device["boundary"] }))
}

fn the_policy_digest_covers_the_boundary(lab: &Lab) -> Check {
    let host = lab.session()?;
    let mut rest = host.device["boundary"].clone();
    let stated = rest.as_object_mut().and_then(|fields| fields.remove("policy_digest"));
    rest.sort_all_objects();
    host.same(stated, format!("{:x}", Sha256::digest(rest.to_string())))
}

fn extensions_are_described_and_not_advertised(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let described = host.ok("x.describe", json!({}))?;
    let is_hidden = |name: &Value| {
        text(name).starts_with("x.") && !items(&host.device["available_methods"]).contains(name)
    };
    host.that(
        !text(&described["name"]).is_empty() && items(&described["methods"]).iter().all(is_hidden),
        "a name, and `x.` methods",
        &described,
    )
}
