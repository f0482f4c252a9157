//! Configuration, and what hosts expect of the executable.

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;

use crate::rig::*;

#[test]
fn a_flag_beats_a_variable_beats_inline_json_beats_the_file() {
    let file = json!({ "name": "file", "description": "file", "device_id": "file", "limits": { "max_processes": 3 } });
    let inline = json!({ "name": "inline", "description": "inline", "device_id": "inline", "limits": { "max_file_bytes": 4 } });
    let device = Host::launch(&file, |envd| {
        envd.env("A13N_ENVD_CONFIG_JSON", inline.to_string())
            .env("A13N_ENVD_EXECUTABLE", "ignored");
        envd.env("A13N_ENVD_NAME", "variable")
            .env("A13N_ENVD_DESCRIPTION", "variable")
            .args(["--name", "flag"]);
    })
    .ready()
    .device;
    assert_eq!(
        [&device["display_name"], &device["description"], &device["device_id"]],
        ["flag", "variable", "inline"]
    );
    assert_eq!([&device["limits"]["max_processes"], &device["limits"]["max_file_bytes"]], [3, 4]);
}

#[test]
fn a_config_file_may_have_a_bom_and_crlf() {
    let host = Host::launch(&json!({}), |envd| {
        std::fs::write(
            envd.get_args().nth(1).unwrap(),
            "\u{feff}{\r\n  \"name\": \"Zoë\"\r\n}\r\n",
        )
        .unwrap();
    });
    assert_eq!(host.ready().device["display_name"], "Zoë");
}

#[test]
fn a_bad_setting_stops_the_start_and_is_named() {
    for (config, variable, named) in [
        (json!({ "idle_timeout": 5 }), ("NAME", "n"), "did you mean `idle_timeout_ms`"),
        (json!({ "sandbox": { "mode": "restricted" } }), ("NAME", "n"), "`sandbox`"),
        (json!([]), ("NAME", "n"), "must be a JSON object"),
        (json!({}), ("FULL_CONTROLL", "1"), "did you mean A13N_ENVD_FULL_CONTROL"),
        (json!({}), ("FULL_CONTROL", "yes"), "must be true, false, 1 or 0"),
        (json!({}), ("ALLOW_SUDO", "0"), "`execution.allow_sudo`"),
        (json!({}), ("HTTP_BIND", "127.0.0.1:1"), "does not apply to the transport"),
        (json!({}), ("TRANSPORT", "http"), "A13N_ENVD_HTTP_BIND: is required"),
        (json!({}), ("RUNTIME_DIR", "here"), "must be an absolute path"),
    ] {
        let output = Scratch::new(&config)
            .envd()
            .env(format!("A13N_ENVD_{}", variable.0), variable.1)
            .output()
            .unwrap();
        let complaint = String::from_utf8(output.stderr).unwrap();
        assert_eq!(
            (output.status.code(), output.stdout.len(), complaint.lines().count()),
            (Some(1), 0, 1)
        );
        assert!(complaint.contains(named), "{complaint}");
    }
}

#[test]
fn a_runtime_directory_has_one_daemon_and_its_identity_lasts() {
    let mut first = session();
    let runtime = first.scratch.join("runtime");
    let rival = first.scratch.envd().output().unwrap();
    assert!(String::from_utf8_lossy(&rival.stderr).contains("another daemon is using it"));

    first.sh("head -c 300000 /dev/zero");
    first.daemon.signal("KILL");
    first.daemon.wait();
    let second =
        Host::launch(&json!({}), |envd| _ = envd.env("A13N_ENVD_RUNTIME_DIR", &runtime)).ready();
    assert_eq!(second.device["device_id"], first.device["device_id"]);
    assert_ne!(second.device["generation"], first.device["generation"]);
    assert_eq!(std::fs::read_dir(runtime.join("envd-spool")).unwrap().count(), 0);
}

#[test]
fn the_version_follows_the_name_that_it_is_called_by() {
    for (name, version) in [
        ("/opt/a13n-envd", "a13n-envd 0.5.1\n"),
        ("a13n-envd-0.0.6", "a13n-envd 0.0.6\n"),
        ("envd", concat!("envd ", env!("CARGO_PKG_VERSION"), "\n")),
    ] {
        let output = Command::new(ENVD).arg0(name).arg("--version").output().unwrap();
        assert_eq!((&output.stdout[..], output.stderr.len()), (version.as_bytes(), 0));
    }
}

#[test]
fn trusted_roots_and_profiles_decide_what_a_name_means() {
    let tools = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/bin/true", tools.path().join("escape")).unwrap();
    let profile = json!({
        "profile_id": "default", "display_name": "sh", "native_executable": "/bin/sh", "fixed_arguments": ["-c"],
        "executable_search_roots": ["/usr/bin"], "max_script_bytes": 20, "safe_base_environment": { "TINT": "teal" },
    });
    let config = json!({ "trusted_executable_roots": [tools.path()], "shell_profiles": [profile] });
    let mut host = Host::launch(&config, |_| {}).ready();
    assert_eq!(host.sh("echo $TINT $PATH"), "teal /usr/bin\n");
    host.fails("shell.exec", script(&":".repeat(21)), "invalid_params");
    for name in ["true", "escape"] {
        host.fails("shell.exec", crate::commands::argv(name, &[]), "denied");
    }
}
