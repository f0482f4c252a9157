//! What a manifest can take from `devcontainer.json`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use envd_client::spec::shell_quoted;
use serde_json::{Map, Value};

use super::{Project, Source};

const PLACES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];
/// In the order in which they run.
const COMMANDS: [&str; 3] = ["onCreateCommand", "updateContentCommand", "postCreateCommand"];
/// They are for an editor, and change nothing in the container.
const FOR_EDITORS: [&str; 7] = [
    "$schema",
    "customizations",
    "extensions",
    "name",
    "otherPortsAttributes",
    "portsAttributes",
    "settings",
];

pub(super) fn read() -> Result<Option<Project>> {
    let Some(path) = PLACES.iter().map(Path::new).find(|path| path.exists()) else {
        return Ok(None);
    };
    let read = || interpret(json5::from_str(&eip_settings::read_text(path, 1 << 20)?)?, path);
    read().with_context(|| path.display().to_string()).map(Some)
}

fn interpret(mut keys: Map<String, Value>, path: &Path) -> Result<Project> {
    let mut build = match keys.remove("build") {
        Some(Value::Object(build)) => build,
        _ => Map::new(),
    };
    let mut take = |inner, outer| {
        Some(build.remove(inner).or_else(|| keys.remove(outer))?.as_str()?.to_owned())
    };
    let beside = |name: &str| -> PathBuf { path.with_file_name(name) };
    let source = match (
        take("dockerfile", "dockerFile"),
        take("context", "context"),
        take("image", "image"),
    ) {
        (Some(file), context, _) => Source::Dockerfile {
            path: beside(&file),
            context: beside(context.as_deref().unwrap_or(".")),
        },
        (None, _, Some(image)) => Source::Image(image),
        _ if keys.contains_key("dockerComposeFile") => {
            bail!(
                "`dockerComposeFile` cannot be honoured; start those services yourself, and use `eip --on container:NAME`"
            )
        }
        _ => bail!("it has neither `image` nor `build.dockerfile`"),
    };
    let mut project = Project::new(source, path);
    let arguments = build.remove("args");
    project.left_out.extend(build.keys().map(|key| format!("build.{key}")));
    // `${…}` stands for what only an editor knows.
    let is_plain = |value: &Value| !value.to_string().contains("${");
    let variables = ["containerEnv", "remoteEnv"].map(|key| (key, keys.remove(key)));
    for (key, given) in variables.into_iter().chain([("build.args", arguments)]) {
        let pairs =
            if key == "build.args" { &mut project.build_args } else { &mut project.variables };
        for (name, value) in given.iter().filter_map(Value::as_object).flatten() {
            match value.as_str().filter(|_| is_plain(value)) {
                Some(text) => _ = pairs.insert(name.clone(), text.into()),
                None => project.left_out.push(format!("{key}.{name}")),
            }
        }
    }
    for key in COMMANDS {
        if keys.get(key).is_some_and(is_plain) {
            project.commands.extend(keys.remove(key).iter().flat_map(scripts));
        }
    }
    project
        .left_out
        .extend(keys.into_iter().map(|(key, _)| key).filter(|key| !FOR_EDITORS.contains(&&**key)));
    Ok(project)
}

/// A command is a script, a list of words, or several of those by name.
fn scripts(command: &Value) -> Vec<String> {
    match command {
        Value::String(script) => vec![script.clone()],
        Value::Array(words) => {
            vec![Vec::from_iter(words.iter().filter_map(Value::as_str).map(shell_quoted)).join(" ")]
        }
        Value::Object(named) => named.values().flat_map(scripts).collect(),
        _ => Vec::new(),
    }
}
