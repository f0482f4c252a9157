//! `eip init`: a manifest for this project, and the lines for MCP clients.

mod devcontainer;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use eip_providers::Image;
use envd_client::spec::shell_quoted;
use serde_json::json;

use crate::output::complain;

/// A file that tells a project's kind, and an image with its tools.
const USUAL_IMAGES: [(&str, &str); 7] = [
    ("Cargo.toml", "rust:1"),
    ("pyproject.toml", "python:3.13"),
    ("requirements.txt", "python:3.13"),
    ("setup.py", "python:3.13"),
    ("package.json", "node:22"),
    ("pom.xml", "maven:3"),
    ("go.mod", "golang:1"),
];
/// Below the minute after which the usual clients cancel a call.
const YIELD_AFTER: &str = "45s";
/// Codex cuts the middle out of a result of over 10,000 tokens.
const CODEX_RESULT_BYTES: &str = "32000";

struct Project {
    source: Source,
    /// The file that it was taken from.
    origin: PathBuf,
    variables: BTreeMap<String, String>,
    build_args: BTreeMap<String, String>,
    /// They run once, in order.
    commands: Vec<String>,
    /// The keys of that file that a manifest cannot honour.
    left_out: Vec<String>,
}

enum Source {
    Image(String),
    Dockerfile { path: PathBuf, context: PathBuf },
}

pub(crate) fn init(name: &str, image: Option<&str>) -> Result<u8> {
    eip_providers::Store::check_name(name)?;
    ensure!(!name.contains('.'), "`eip init` takes no `.` in a name; use `-`");
    let here = std::env::current_dir()?;
    let project = match image {
        Some(image) => Project::new(Source::Image(image.into()), "--image".as_ref()),
        None => Project::find()?,
    };
    let (manifest, path) = (project.manifest(&here)?, format!(".eip/environments/{name}.toml"));
    let written = fs::create_dir_all(".eip/environments")
        .and_then(|()| fs::File::create_new(&path)?.write_all(manifest.as_bytes()));
    match written {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
            bail!("{path} exists; remove it, or give `eip init` another name")
        }
        written => written.with_context(|| path.clone())?,
    }
    if !project.left_out.is_empty() {
        complain(format_args!(
            "these keys of {} cannot be honoured, and are left out: {}",
            project.origin.display(),
            project.left_out.join(", ")
        ));
    }
    let origin = project.origin.display();
    let advice = format!(
        "Wrote {path}, from {origin}. Read it, and then trust and start it:\n  eip env up {name}\n"
    );
    io::stdout().write_all((advice + &client_lines(name, &here)?).as_bytes())?;
    Ok(0)
}

impl Project {
    fn new(source: Source, origin: &Path) -> Self {
        Self {
            source,
            origin: origin.into(),
            variables: BTreeMap::new(),
            build_args: BTreeMap::new(),
            commands: Vec::new(),
            left_out: Vec::new(),
        }
    }

    fn find() -> Result<Self> {
        if let Some(project) = devcontainer::read()? {
            return Ok(project);
        }
        if Path::new("Dockerfile").is_file() {
            let source = Source::Dockerfile { path: "Dockerfile".into(), context: ".".into() };
            return Ok(Self::new(source, "Dockerfile".as_ref()));
        }
        let usual = USUAL_IMAGES.iter().find(|(file, _)| Path::new(file).exists());
        let (file, image) = usual.context(
            "there is no devcontainer.json, Dockerfile or known kind of project here; give --image",
        )?;
        Ok(Self::new(Source::Image((*image).into()), file.as_ref()))
    }

    /// A JSON string is a TOML one too.
    fn manifest(&self, here: &Path) -> Result<String> {
        let in_project = |path: &Path| {
            let real = path
                .canonicalize()
                .with_context(|| format!("{} names {path:?}", self.origin.display()))?;
            let spelled = real
                .strip_prefix(here)
                .map_or(real.clone(), |below| Path::new("${project}").join(below));
            anyhow::Ok(json!(spelled.to_string_lossy().trim_end_matches('/')))
        };
        let source = match &self.source {
            Source::Image(image) => format!("image = {}", json!(image)),
            Source::Dockerfile { path, context } => format!(
                "dockerfile = {}\nbuild_context = {}",
                in_project(path)?,
                in_project(context)?
            ),
        };
        let target = Some(Image::usual_target(here))
            .filter(|&it| it != here)
            .unwrap_or("${project}".as_ref())
            .display();
        let mut text = format!(
            r#"manifest_version = 1
provider = "docker"

[configuration]
{source}
mounts = [{{ source = "${{project}}", target = "{target}", read_only = false }}]
working_directory = "{target}"
# Commands run as you, and cannot change Git's configuration and hooks, or .eip.
checkout = true
# They get the variables that the image's login profile sets.
login_profile = true
# disable_network = true
# memory_gb = 8
"#
        );
        if !self.commands.is_empty() {
            let script =
                Vec::from_iter(self.commands.iter().map(|command| format!("(\n{command}\n)")))
                    .join(" && ");
            text += &format!(
                "# It runs once in each new container.\ninit_script = {}\n",
                json!(script)
            );
        }
        if !self.left_out.is_empty() {
            text += &format!(
                "# These keys of {} are left out: {}\n",
                self.origin.display(),
                json!(self.left_out)
            );
        }
        for (table, pairs) in [("build_args", &self.build_args), ("environment", &self.variables)] {
            text.extend((!pairs.is_empty()).then(|| format!("\n[configuration.{table}]\n")));
            text.extend(
                pairs.iter().map(|(name, value)| format!("{} = {}\n", json!(name), json!(value))),
            );
        }
        Ok(text)
    }
}

/// A client may start `eip` in any folder, and drops most variables. So `env` sets all that it needs.
fn client_lines(name: &str, here: &Path) -> Result<String> {
    let needed = ["DOCKER_HOST", "XDG_CONFIG_HOME", "XDG_STATE_HOME"];
    let mut words = vec!["-C".into(), here.to_string_lossy().into_owned()];
    words.extend(
        needed.iter().filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?))),
    );
    words.push(std::env::current_exe()?.to_string_lossy().into());
    words.extend(["--on", name, "mcp", "--yield-after", YIELD_AFTER].map(String::from));
    let line = Vec::from_iter(words.iter().map(|word| shell_quoted(word))).join(" ");
    let server = json!({ name: { "command": "env", "args": words } });
    Ok(format!(
        "\nClaude Code:\n  claude mcp add {name} -- env {line}\n\
         \nCodex:\n  codex mcp add {name} -- env {line} --max-result-bytes {CODEX_RESULT_BYTES}\n\
         \nCursor, Gemini CLI and others:\n  {}\n\
         \nVS Code:\n  {}\n",
        json!({ "mcpServers": server }),
        json!({ "servers": server })
    ))
}
