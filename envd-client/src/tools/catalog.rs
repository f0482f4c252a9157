//! The table of tools.

use std::pin::Pin;
use std::str::FromStr;

use eip_spec::Method;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Answer, Reply, Workbench};
use crate::Error;

#[derive(PartialEq)]
enum Effect {
    Reads,
    Changes,
}

#[derive(PartialEq)]
enum BuildsOn {
    Nothing,
    /// On a shell, a job or a runtime, which end with their Session.
    EarlierCalls,
}

macro_rules! tools {
    ($(
        #[doc = $about:literal]
        $(#[cfg($when:meta)])?
        $tool:ident $title:literal $name:ident($module:ident::$arguments:ident): $effect:ident, builds on $past:ident, needs $method:ident;
    )*) => {
        /// A tool. The first line of each one's documentation is what a model is told.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Tool {
            $(#[doc = $about] $(#[cfg($when)])? $tool,)*
        }

        impl Tool {
            /// The standard ones, and then those that are served only when asked for.
            pub const KNOWN: &[Self] = &[$($(#[cfg($when)])? Self::$tool,)*];

            /// What a model calls it.
            pub fn name(self) -> &'static str {
                match self { $($(#[cfg($when)])? Self::$tool => stringify!($name),)* }
            }

            /// What a person is shown while it runs.
            pub fn title(self) -> &'static str {
                match self { $($(#[cfg($when)])? Self::$tool => $title,)* }
            }

            /// What it does, for a model.
            pub fn description(self) -> &'static str {
                match self { $($(#[cfg($when)])? Self::$tool => $about.trim_start(),)* }
            }

            /// The JSON Schema of its arguments.
            pub fn schema(self) -> Map<String, Value> {
                match self { $($(#[cfg($when)])? Self::$tool => schema::<super::$module::$arguments>(),)* }
            }

            /// Whether it changes nothing in the environment.
            pub fn is_read_only(self) -> bool {
                Effect::Reads == match self { $($(#[cfg($when)])? Self::$tool => Effect::$effect,)* }
            }

            pub(super) fn needs_its_session(self) -> bool {
                BuildsOn::EarlierCalls == match self { $($(#[cfg($when)])? Self::$tool => BuildsOn::$past,)* }
            }

            /// The method without which it cannot be served.
            pub(super) fn needs(self) -> Method {
                match self { $($(#[cfg($when)])? Self::$tool => Method::$method,)* }
            }
        }

        impl Workbench {
            pub(super) async fn run(&self, tool: Tool, arguments: &Value) -> Answer<Reply> {
                match tool { $($(#[cfg($when)])? Tool::$tool => boxed(parse(arguments)?, |it| self.$name(it)).await.map(Reply::from),)* }
            }
        }
    };
}

tools! {
    /// Read a text file, up to 2000 lines or 50 KiB at a time, or look at a picture. A note at the end says how to go on.
    Read "Read a file" read(read::Read): Reads, builds on Nothing, needs FileOpenReader;
    /// Find files by a glob over their whole relative path, newest first. `*.py` looks in one folder and `**/*.py` in all. Case is ignored, and what .gitignore excludes is left out.
    Find "Find files" find(find::Find): Reads, builds on Nothing, needs FileFind;
    /// Search the contents of files with a regular expression in ripgrep's syntax. Hidden files are searched; ignored and binary ones are not.
    Grep "Search files" grep(grep::Grep): Reads, builds on Nothing, needs FileSearch;
    /// Replace one exact piece of text in a file. It must occur exactly once, unless you ask for all.
    Edit "Edit a file" edit(patch::Edit): Changes, builds on Nothing, needs FileOpenWriter;
    /// Edit a file with SEARCH/REPLACE blocks, or a unified diff. Each search must match exactly once. Every block is applied, or none.
    Patch "Patch a file" patch(patch::Patch): Changes, builds on Nothing, needs FileOpenWriter;
    /// Create or overwrite a file, and make its folders. To change part of a file, use edit.
    Write "Write a file" write(write::Write): Changes, builds on Nothing, needs FileOpenWriter;
    /// Run a shell command, with no input, and get the last 2000 lines or 50 KiB of its output. Each call starts afresh in the working directory.
    Bash "Run a command" bash(bash::Bash): Changes, builds on Nothing, needs ProcessStart;
    /// Like bash, in one lasting shell: the directory, variables and functions carry over. A timeout ends only that command.
    Shell "Run in the lasting shell" shell(bash::Bash): Changes, builds on EarlierCalls, needs XShellRun;
    /// Start a command in the background, such as a server, or an interactive program on a terminal. Gives its job id.
    JobStart "Start a job" job_start(jobs::Start): Changes, builds on Nothing, needs ProcessStart;
    /// Get what a job has printed since you last asked, and whether it has ended.
    JobOutput "Read a job's output" job_output(jobs::Output): Reads, builds on EarlierCalls, needs ProcessStart;
    /// Send input to a job. On a terminal these are keys: "\r" is Enter, "\u0003" Ctrl-C and "\u001b" Escape.
    JobInput "Send input to a job" job_input(jobs::Input): Changes, builds on EarlierCalls, needs ProcessStart;
    /// See what a job's terminal shows, as plain text, with the cursor's position.
    JobScreen "See a job's screen" job_screen(jobs::Named): Reads, builds on EarlierCalls, needs XTerminalScreen;
    /// End a job, and all that it started.
    JobKill "End a job" job_kill(jobs::Named): Changes, builds on EarlierCalls, needs ProcessStart;
    /// Run code in a lasting interpreter: variables carry over, also after an exception or a timeout. The value of a last expression is shown, and figures come back as pictures.
    #[cfg(feature = "runtimes")]
    Execute "Execute code" execute(runtimes::Execute): Changes, builds on EarlierCalls, needs ProcessStart;
    /// See and steer the desktop. Start with a screenshot: positions are its pixels. Each action of the pointer or the keyboard gives a new one.
    Computer "Use the desktop" computer(computer::Computer): Changes, builds on EarlierCalls, needs ComputerObserve;
    /// Show what has changed in the working directory since you began, as a patch. It covers what commands did, and files that Git ignores.
    #[cfg(feature = "checkpoints")]
    Diff "Show what changed" diff(history::Diff): Reads, builds on Nothing, needs XCheckpointDiff;
    /// Take back what your last call changed in the working directory, even if it was a command such as rm. It does not take back commits, processes or anything outside that folder.
    #[cfg(feature = "checkpoints")]
    Undo "Undo changes" undo(history::Undo): Changes, builds on Nothing, needs XCheckpointRestore;
}

impl Tool {
    /// All that need neither a desktop nor checkpoints. Their rows come before that of `computer`.
    pub const ALL: &[Self] = Self::KNOWN.split_at(Self::Computer as usize).0;

    /// With either of these, a checkpoint is saved around each call that can write.
    #[cfg(feature = "checkpoints")]
    pub const FOR_CHECKPOINTS: &[Self] = &[Self::Diff, Self::Undo];

    /// `read`, `find`, `grep`, `edit`, `patch`, `write` and `bash`.
    pub const STANDARD: &[Self] =
        &[Self::Read, Self::Find, Self::Grep, Self::Edit, Self::Patch, Self::Write, Self::Bash];

    /// What a model needs for a command that has become a job.
    pub const FOR_JOBS: &[Self] = &[Self::JobOutput, Self::JobInput, Self::JobKill];

    /// Whether it runs or steers a command, which may reach anything.
    pub fn is_about_a_command(self) -> bool {
        matches!(self.needs(), Method::ProcessStart | Method::XShellRun)
    }

    /// The schema for an API's strict mode: every argument is required, and an optional one may be null.
    pub fn strict_schema(self) -> Map<String, Value> {
        let mut schema = self.schema();
        let required = schema["required"].as_array().cloned().unwrap_or_default();
        let mut names = Vec::new();
        for (name, property) in schema["properties"].as_object_mut().into_iter().flatten() {
            let (name, Some(keys)) = (json!(name), property.as_object_mut()) else { continue };
            if keys.remove("default").is_none() && !required.contains(&name) {
                let description = keys.remove("description");
                *property =
                    json!({ "anyOf": [keys, { "type": "null" }], "description": description });
            }
            names.push(name);
        }
        schema.extend([
            ("required".into(), names.into()),
            ("additionalProperties".into(), false.into()),
        ]);
        schema
    }
}

/// Makes a tool's future in a frame of its own. A debug build would keep room for all of them on the
/// stack, and twice over when code calls a tool.
fn boxed<A, F>(arguments: A, start: impl FnOnce(A) -> F) -> Pin<Box<F>> {
    Box::pin(start(arguments))
}

/// The arguments fit the schema by now, so only a number that is too large can fail.
fn parse<T: DeserializeOwned>(arguments: &Value) -> Answer<T> {
    eip_settings::from_value(arguments)
        .map_err(|refusal| format!("invalid arguments: {}: {}", refusal.key, refusal.why).into())
}

/// Without the forms that some models' APIs refuse: references, formats and lists of types.
fn schema<T: JsonSchema>() -> Map<String, Value> {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let mut root = settings.into_generator().into_root_schema_for::<T>().to_value();
    let properties = root["properties"].as_object_mut().into_iter().flat_map(Map::values_mut);
    for keys in properties.filter_map(Value::as_object_mut) {
        keys.remove("format");
        if let Some(kind) = keys.get("type").and_then(|kinds| kinds.get(0)).cloned() {
            keys.insert("type".into(), kind);
        }
    }
    if root["required"].is_null() {
        root["required"] = json!([]);
    }
    ["type", "properties", "required"]
        .map(|key| (key.to_owned(), root[key].take()))
        .into_iter()
        .collect()
}

impl FromStr for Tool {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::KNOWN.iter().copied().find(|tool| tool.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::KNOWN.iter().map(|tool| tool.name()).collect();
            Error::Invalid(format!("there is no such tool; there are {}", names.join(", ")))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_strict_schema_requires_all_and_takes_null_for_what_has_no_default() {
        let (plain, strict) = (Tool::Find.schema(), Tool::Find.strict_schema());
        assert_eq!(
            (&plain["required"], &plain["properties"]["path"]["type"]),
            (&json!(["pattern"]), &json!("string"))
        );
        assert_eq!(strict["required"].as_array().unwrap().len(), 3);
        assert_eq!(
            strict["properties"]["path"]["anyOf"],
            json!([{ "type": "string" }, { "type": "null" }])
        );
        assert_eq!(strict["properties"]["limit"]["type"], "integer");
        assert!(
            Tool::KNOWN.iter().all(|tool| tool.strict_schema()["additionalProperties"] == false)
        );
    }
}
