//! Configuration, and what hosts expect of the executable.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use envd_client::{Device, Endpoint, ErrorType};
use serde_json::json;

const ENVD: &str = env!("CARGO_BIN_EXE_envd");

struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new(config: impl ToString) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        std::fs::write(scratch.join("config.json"), config.to_string()).unwrap();
        scratch
    }

    fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `envd`, as a host launches it.
    fn envd(&self) -> Command {
        let mut command = Command::new(ENVD);
        command.arg("--config").arg(self.join("config.json")).current_dir(self.0.path());
        command.env("A13N_ENVD_RUNTIME_DIR", self.join("runtime"));
        command
    }
}

async fn connect(envd: Command) -> Device {
    Device::connect(Endpoint::stdio(envd)).await.unwrap()
}

#[tokio::test]
async fn a_flag_beats_a_variable_beats_inline_json_beats_the_file() {
    let scratch = Scratch::new(
        json!({ "name": "file", "description": "file", "device_id": "file", "limits": { "max_processes": 3 } }),
    );
    let inline = json!({ "name": "inline", "description": "inline", "device_id": "inline", "limits": { "max_file_bytes": 4 } });
    let mut envd = scratch.envd();
    envd.env("A13N_ENVD_CONFIG_JSON", inline.to_string()).env("A13N_ENVD_EXECUTABLE", "ignored");
    envd.env("A13N_ENVD_NAME", "variable")
        .env("A13N_ENVD_DESCRIPTION", "variable")
        .args(["--name", "flag"]);
    let device = json!(connect(envd).await.descriptor());
    assert_eq!(
        [&device["display_name"], &device["description"], &device["device_id"]],
        ["flag", "variable", "inline"]
    );
    assert_eq!([&device["limits"]["max_processes"], &device["limits"]["max_file_bytes"]], [3, 4]);
}

#[tokio::test]
async fn a_config_file_may_have_a_bom_and_crlf_and_a_runtime_directory_has_one_daemon() {
    let scratch = Scratch::new("\u{feff}{\r\n  \"name\": \"Zoë\"\r\n}\r\n");
    let first = connect(scratch.envd()).await;
    assert_eq!(first.descriptor().display_name.as_deref(), Some("Zoë"));
    assert!(
        String::from_utf8_lossy(&scratch.envd().output().unwrap().stderr)
            .contains("another daemon is using it")
    );
}

#[tokio::test]
async fn a_tilde_is_the_home_folder_in_a_flag_a_variable_and_a_key() {
    let scratch = Scratch::new(json!({ "default_working_directory": "~/runtime" }));
    let mut envd = Command::new(ENVD);
    envd.arg("--config=~/config.json").env("HOME", scratch.0.path());
    envd.env("A13N_ENVD_RUNTIME_DIR", "~/runtime");
    let device = connect(envd).await;
    let directory = PathBuf::from(device.descriptor().default_working_directory.as_str());
    assert!(directory == scratch.join("runtime") && directory.is_dir(), "{directory:?}");
}

#[tokio::test]
async fn the_variables_that_kubernetes_sets_for_a_service_are_no_settings() {
    let scratch = Scratch::new(json!({ "name": "in a Pod" }));
    let mut envd = scratch.envd();
    for service in ["A13N_ENVD", "A13N_ENVD_HTTP"] {
        for (name, value) in [
            ("SERVICE_HOST", "10.0.0.9"),
            ("SERVICE_PORT", "7447"),
            ("SERVICE_PORT_EIP", "7447"),
            ("PORT", "tcp://10.0.0.9:7447"),
            ("PORT_7447_TCP", "tcp://10.0.0.9:7447"),
            ("PORT_7447_TCP_PORT", "7447"),
        ] {
            envd.env(format!("{service}_{name}"), value);
        }
    }
    assert_eq!(connect(envd).await.descriptor().display_name.as_deref(), Some("in a Pod"));
}

#[test]
fn a_bad_setting_stops_the_start_and_is_named() {
    for (config, variable, named) in [
        (json!({ "idle_timeout": 5 }), ("NAME", "n"), "did you mean `idle_timeout_ms`"),
        (
            json!({ "sandbox": { "mode": "restricted", "grants": [{ "path": "/etc", "access": "read_only" }] } }),
            ("NAME", "n"),
            "`sandbox`",
        ),
        (json!([]), ("NAME", "n"), "must be a JSON object"),
        (json!({ "limits": { "max_sessions": "9" } }), ("NAME", "n"), "expected a whole number"),
        (json!({}), ("CONFIG_JSON", "{} // none"), "line 1 has a comment"),
        (
            json!({}),
            ("RUNTIME_DIR", concat!(env!("CARGO_BIN_EXE_envd"), "/x")),
            ": Not a directory\n",
        ),
        (json!({}), ("PORT", "7447"), "A13N_ENVD_PORT: unknown"),
        (json!({}), ("FULL_CONTROLL", "1"), "did you mean A13N_ENVD_FULL_CONTROL"),
        (json!({}), ("FULL_CONTROL", "yes"), "must be true, false, 1 or 0"),
        (json!({}), ("EGRESS_MODE", "filtered"), "`egress.mode`"),
        (json!({}), ("HTTP_BIND", "127.0.0.1:1"), "does not apply to the transport"),
        (json!({}), ("TRANSPORT", "http"), "A13N_ENVD_HTTP_BIND: is required"),
        (json!({}), ("RUNTIME_DIR", "here"), "must be an absolute path"),
    ] {
        let output = Scratch::new(config)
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

#[tokio::test]
async fn trusted_roots_and_profiles_decide_what_a_name_means() {
    let tools = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/bin/true", tools.path().join("escape")).unwrap();
    let profile = json!({
        "profile_id": "default", "display_name": "sh", "native_executable": "/bin/sh", "fixed_arguments": ["-c"],
        "executable_search_roots": ["/usr/bin"], "max_script_bytes": 20, "safe_base_environment": { "TINT": "teal" },
    });
    let scratch = Scratch::new(
        json!({ "trusted_executable_roots": [tools.path()], "shell_profiles": [profile] }),
    );
    let session = connect(scratch.envd()).await.open_session().await.unwrap();
    assert_eq!(
        session.shell("echo $TINT $PATH").output().await.unwrap().stdout,
        b"teal /usr/bin\n"
    );
    assert_eq!(
        session.shell(":".repeat(21)).status().await.unwrap_err().error_type(),
        Some(ErrorType::InvalidParams)
    );
    for name in ["true", "escape"] {
        assert_eq!(
            session.command(name).status().await.unwrap_err().error_type(),
            Some(ErrorType::Denied)
        );
    }
}

#[tokio::test]
async fn a_refusal_names_the_setting_or_the_method_that_was_meant() {
    let scratch = Scratch::new(
        json!({ "full_control": true, "limits": { "max_sessions": 1, "max_processes": 1 } }),
    );
    let session = connect(scratch.envd()).await.open_session().await.unwrap();
    let _running = session.command("cat").pipe_stdin().spawn().await.unwrap();
    session.write("f", "a\nb\n").await.unwrap();
    for (error, expected) in [
        (session.device().open_session().await.unwrap_err(), "max_sessions"),
        (session.command("true").status().await.unwrap_err(), "max_processes"),
        (
            session.call_json("file.stst", Default::default()).await.unwrap_err(),
            "did you mean `file.stat`",
        ),
        (
            session.patch("f", "@@ -1 +1 @@\n-a\n+A\n@@ -2 +2 @@\n-x\n+B\n").await.unwrap_err(),
            "hunk 2: line 2",
        ),
    ] {
        assert!(error.to_string().contains(expected), "{error}");
    }
}
