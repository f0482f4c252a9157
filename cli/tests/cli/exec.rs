//! `eip exec`, and the runtimes that manifests and modules declare.

use serde_json::{Value, json};

use crate::rig::*;

/// It gives back its request, as output and as a value.
const DECLARED: &str = r#"
[runtimes.mirror]
command = ["python3", "-c", """
import json
with open(4, 'w', 1) as host:
    for line in open(3):
        print(json.dumps({'type': 'output', 'output': json.loads(line)}), file=host)
        print(json.dumps({'type': 'done', 'value': line}), file=host)
"""]
docs = "It mirrors."
tool_docs = "It calls nothing."
redact = ["settings.plan"]
secrets = { key = "MIRROR_KEY" }
secrets_schema = { properties.key.minLength = 8 }
settings_schema = { properties.plan.type = "string", additionalProperties = false }
"#;

fn write(folder: &Folder, path: &str, text: &str) {
    std::fs::create_dir_all(folder.join(path).parent().unwrap()).unwrap();
    std::fs::write(folder.join(path), text).unwrap();
}

fn manifest(runtimes: &str) -> String {
    format!("provider = 'a13n.local-envd'\nbackend.full_control = true\n{runtimes}")
}

#[test]
fn the_exit_code_tells_how_it_ended() {
    let folder = Folder::new();
    assert_eq!(folder.ok("eip exec python 'print(1, end=\"\"); 2'"), "1\n2\n");
    assert_eq!(
        folder.ok(r"printf '\xef\xbb\xbflet a = 1\r\n\r\na + 1\r\n' | eip exec node"),
        "2\n"
    );
    folder.fails("eip exec python 1/0", 1, "ZeroDivisionError");
    folder.fails("eip exec --timeout 0.1 node 'for (;;);'", 124, "timed out after 0.1 seconds");
    folder.fails("eip exec ruby 1", 125, "there are node, python");
    let stop = "eip --json exec python \"import os; os.kill($$, 2)\nwhile True: pass\"";
    let (code, printed, _) = folder.run(&format!("exec {stop}"));
    let execution: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!((code, &execution["outcome"]), (130, &json!("canceled")));
}

#[test]
fn a_guest_without_the_program_is_told_of_no_such_runtime() {
    let folder = Folder::new();
    write(
        &folder,
        "my config/eip/environments/bare.toml",
        &manifest("variables.PATH = '/nowhere'"),
    );
    assert!(
        folder.ok("eip env docs bare --all-tools").contains("There is no `python3` and no `node`")
    );
    folder.fails("eip --on bare exec python 1", 125, "python3: not found");
}

#[test]
fn all_tools_has_execute_unless_a_shell_is_excluded() {
    let folder = Folder::new();
    write(&folder, "my config/eip/environments/here.toml", &manifest(""));
    for (flags, is_served) in [
        ("", false),
        ("--all-tools", true),
        ("--all-tools --exclude bash", false),
        ("--all-tools --exclude shell", false),
        ("--include execute --exclude bash", true),
    ] {
        let docs = folder.ok(&format!("eip env docs here {flags}"));
        assert_eq!(docs.contains("- `execute`: "), is_served, "{flags}");
    }
}

#[test]
fn a_declared_runtime_has_its_docs_schemas_and_redaction() {
    let folder = Folder::new();
    let module = format!(
        "key = 'acme.here'\nsecrets_schema.type = 'null'\n\
         command = ['bash', '-c', '''read -r; echo '{{\"type\": \"done\"}}'; exec envd stdio''']\n{DECLARED}"
    );
    write(&folder, "my config/eip/modules/here/module.toml", &module);
    write(&folder, "my config/eip/environments/by-module.toml", "provider = 'acme.here'");
    let with_bom = format!("\u{feff}{}", manifest(DECLARED).replace('\n', "\r\n"));
    write(&folder, "my config/eip/environments/by-manifest.toml", &with_bom);
    for name in ["by-manifest", "by-module"] {
        let docs = folder.ok(&format!("eip env docs {name} --all-tools"));
        assert!(docs.contains("### mirror\n\nIt mirrors.\n\nIts `settings` have"), "{docs}");
        assert!(docs.contains("It calls nothing."));

        let exec = format!("eip --on {name} --json exec mirror hello");
        let printed =
            folder.ok(&format!(r#"MIRROR_KEY=open-sesame {exec} --settings '{{"plan": "a"}}'"#));
        let execution: Value = serde_json::from_str(&printed).unwrap();
        assert_eq!(execution["output"]["code"], "hello");
        assert_eq!(execution["output"]["settings"]["plan"], "***REDACTED***");
        assert!(execution["value"].as_str().unwrap().contains(r#""key":"***REDACTED***""#));
        assert!(!printed.contains("sesame"));

        folder.fails(
            &format!(r#"{exec} --settings '{{"plan": 1}}'"#),
            125,
            "`settings.plan`: want string",
        );
        folder.fails(&exec, 125, "`secrets.key` names is not set");
        folder.fails(&format!("MIRROR_KEY=short {exec}"), 125, "at least 8 characters");
    }
}

#[test]
fn a_bad_declaration_is_refused_at_its_line() {
    let folder = Folder::new();
    for (declaration, complaint) in [
        ("runtimes.a.command = []", "bad.toml:3: `runtimes.a.command`: must name a program"),
        ("runtimes.A.command = ['a']", "a name must be small letters"),
        ("runtimes.a.comand = ['a']", "comand"),
        ("runtimes.a = { command = ['a'], redact = ['['] }", "`runtimes.a.redact`"),
        (
            "runtimes.a = { command = ['a'], settings_schema.type = 3 }",
            "`runtimes.a.settings_schema`",
        ),
        ("runtimes.a = { command = ['a'], secrets.k = 'sk-1' }", "not the secret itself"),
    ] {
        write(&folder, "my config/eip/environments/bad.toml", &manifest(declaration));
        folder.fails("eip env list", 2, complaint);
    }
}

#[test]
fn a_projects_runtime_is_shown_and_needs_trust_again_after_a_change() {
    let folder = Folder::new();
    write(&folder, ".eip/environments/dev.toml", &manifest(""));
    folder.ok("eip --trust --on dev run -- true");
    write(&folder, ".eip/environments/dev.toml", &manifest(DECLARED));
    folder.fails(
        "eip --on dev exec python 1",
        125,
        "as the runtime mirror\n  READS the secret in $MIRROR_KEY",
    );
}
