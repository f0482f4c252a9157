//! Takes a model's arguments as it meant them, and drops none in silence.
//!
//! Models spell names as other tools do, and send numbers as text. The tool's schema says what each
//! argument should be, so this knows no tool.

use eip_spec::{nearest, shell_quoted};
use serde_json::{Map, Value};

use super::Tool;

/// What other tools call our arguments, as [`plain`] spells it. One counts only where the tool has no
/// argument of that name.
const OTHER_NAMES: &[(&str, &[&str])] = &[
    ("path", &["filepath", "file", "filename", "directory", "dir", "folder"]),
    ("command", &["cmd", "script"]),
    ("content", &["contents", "filetext", "text"]),
    ("pattern", &["query", "regex", "glob"]),
    ("glob", &["include"]),
    ("type", &["filetype"]),
    ("ignoreCase", &["i", "caseinsensitive"]),
    ("context", &["c"]),
    ("limit", &["headlimit", "maxresults"]),
    ("offset", &["startline"]),
    ("timeout", &["timeoutseconds"]),
    ("id", &["jobid", "job"]),
    ("text", &["input"]),
    ("old", &["oldstring", "oldstr", "oldtext", "search"]),
    ("new", &["newstring", "newstr", "newtext", "replace", "replacement"]),
    ("all", &["replaceall"]),
    ("edits", &["diff", "patch"]),
    ("runtime", &["language", "lang"]),
];

/// Arguments in which a model says why it calls. They ask for nothing.
const REMARKS: &[&str] =
    &["description", "reason", "explanation", "justification", "comment", "thought", "title"];

/// Arguments that fit their tool's schema.
#[derive(Debug, PartialEq)]
pub(super) struct Arguments {
    pub(super) values: Value,
    /// Names what a tool that only reads has done without.
    pub(super) note: Option<String>,
}

/// Finds the tool with this name among `tools`, and takes its arguments.
pub(super) fn understand(
    tools: &[Tool],
    name: &str,
    given: Value,
) -> Result<(Tool, Arguments), String> {
    let tool = tools.iter().find(|tool| tool.name().eq_ignore_ascii_case(name));
    let &tool = tool.ok_or_else(|| {
        let names: Vec<_> = tools.iter().map(|tool| tool.name()).collect();
        format!("there is no tool {name:.64?}; there are {}", names.join(", "))
    })?;
    Ok((tool, take(tool, given).map_err(|why| format!("invalid arguments: {why}"))?))
}

fn take(tool: Tool, given: Value) -> Result<Arguments, String> {
    let schema = tool.schema();
    let properties = schema["properties"].as_object().expect("a tool's arguments are an object");
    let mut values = Map::new();
    let mut unknown = Vec::new();
    // A strict schema has a model give null for what it leaves out.
    for (spelling, value) in object(given)?.into_iter().filter(|(_, value)| !value.is_null()) {
        let Some((name, property)) = find(properties, &spelling) else {
            if !REMARKS.contains(&&*plain(&spelling)) {
                unknown.push(spelling);
            }
            continue;
        };
        let value = convert(name, property, value)
            .ok_or_else(|| format!("{name} must be {}", expectation(property)))?;
        if values.get(name).is_some_and(|earlier| *earlier != value) {
            return Err(format!("{name} is given twice, with different values"));
        }
        values.insert(name.clone(), value);
    }
    let lack = (!unknown.is_empty()).then(|| lack(tool, properties, &unknown));
    if let Some(lack) = lack.as_ref().filter(|_| !tool.is_read_only()) {
        return Err(format!("{lack}. Nothing was done"));
    }
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    if let Some(name) = required.into_iter().find(|name| !values.contains_key(*name)) {
        let beside = lack.map(|lack| format!(", and {lack}")).unwrap_or_default();
        return Err(format!("{name} is missing{beside}"));
    }
    Ok(Arguments { values: values.into(), note: lack.map(|lack| format!("Ignored: {lack}")) })
}

/// Some clients pass on the text that the model wrote.
fn object(given: Value) -> Result<Map<String, Value>, String> {
    let object = match given {
        Value::Null => Some(Map::new()),
        Value::Object(object) => Some(object),
        Value::String(text) => serde_json::from_str(&text).ok(),
        _ => None,
    };
    object.ok_or_else(|| "they must be a JSON object".into())
}

/// Without case or separators, so that `ignore_case` and `--ignore-case` are `ignoreCase`.
fn plain(name: &str) -> String {
    name.chars().filter(|next| !"_- ".contains(*next)).flat_map(char::to_lowercase).collect()
}

fn find<'a>(properties: &'a Map<String, Value>, spelling: &str) -> Option<(&'a String, &'a Value)> {
    // To grep, `-c` counts and `-I` skips binary files.
    if matches!(spelling, "-c" | "-I") {
        return None;
    }
    let spelling = plain(spelling);
    properties.iter().find(|(name, _)| plain(name) == spelling).or_else(|| {
        let meant = OTHER_NAMES.iter().filter(|(_, others)| others.contains(&&*spelling));
        meant.into_iter().find_map(|(name, _)| properties.get_key_value(*name))
    })
}

/// Gives `None` unless the value has one meaning as what `property` describes.
fn convert(name: &str, property: &Value, value: Value) -> Option<Value> {
    if let Some(words) = words(property) {
        let given = plain(value.as_str()?);
        return words.into_iter().find(|word| plain(word) == given).map(Value::from);
    }
    match (property["type"].as_str()?, value) {
        ("string", Value::String(text)) => Some(text.into()),
        // A fraction has more than one spelling, and the model's is lost.
        ("string", Value::Number(number)) if !number.is_f64() => Some(number.to_string().into()),
        ("string", Value::Array(words)) if name == "command" => {
            let quoted = words.iter().map(|word| word.as_str().map(shell_quoted));
            Some(quoted.collect::<Option<Vec<_>>>()?.join(" ").into())
        }
        // A strict schema has no free object, so it asks for text.
        ("string", object @ Value::Object(_)) if name == "settings" => {
            Some(object.to_string().into())
        }
        ("boolean", value) => match &*as_text(value).to_lowercase() {
            "true" | "yes" | "1" => Some(true.into()),
            "false" | "no" | "0" => Some(false.into()),
            _ => None,
        },
        ("integer", value) => {
            let text = as_text(value);
            let whole: u64 = text.strip_suffix(".0").unwrap_or(&text).parse().ok()?;
            let least = property["minimum"].as_u64().unwrap_or(0);
            (whole >= least).then(|| whole.into())
        }
        ("number", value) => {
            serde_json::Number::from_f64(as_text(value).parse().ok()?).map(Value::from)
        }
        _ => None,
    }
}

fn as_text(value: Value) -> String {
    match value {
        Value::String(text) => text.trim().into(),
        other => other.to_string(),
    }
}

/// The words that an argument is one of, if it is.
fn words(property: &Value) -> Option<Vec<&str>> {
    Some(property["enum"].as_array()?.iter().filter_map(Value::as_str).collect())
}

fn expectation(property: &Value) -> String {
    match (words(property), property["type"].as_str()) {
        (Some(words), _) => format!("one of {}", words.join(", ")),
        (_, Some("integer")) => {
            format!("a whole number from {}", property["minimum"].as_u64().unwrap_or(0))
        }
        (_, Some("number")) => "a number".into(),
        (_, Some("boolean")) => "true or false".into(),
        _ => "text, in quotes".into(),
    }
}

fn lack(tool: Tool, properties: &Map<String, Value>, unknown: &[String]) -> String {
    let names = || properties.keys().map(String::as_str);
    let describe = |name: &String| match (&*plain(name), nearest(name, names())) {
        ("cwd" | "workdir" | "workingdirectory", _) if properties.contains_key("command") => {
            format!("`{name}` (start the command with `cd FOLDER &&`)")
        }
        (_, Some(meant)) => format!("`{name}` (did you mean `{meant}`?)"),
        _ => format!("`{name:.64}`"),
    };
    let shown: Vec<_> = unknown.iter().take(8).map(describe).collect();
    let more = if unknown.len() > shown.len() { " and more" } else { "" };
    let known = names().collect::<Vec<_>>().join(", ");
    format!("{} has no argument {}{more}; it takes {known}", tool.name(), shown.join(", "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn spellings_and_types_are_taken_as_they_were_meant() {
        for (tool, given, meant) in [
            (
                Tool::Read,
                json!({ "file_path": 7, "Offset": " 2", "limit": 3.0 }),
                json!({ "path": "7", "offset": 2, "limit": 3 }),
            ),
            (
                Tool::Grep,
                json!({ "query": "a", "-i": "True", "-C": "1", "output_mode": "filesWithMatches", "glob": "*.c" }),
                json!({ "pattern": "a", "ignoreCase": true, "context": 1, "outputMode": "files_with_matches", "glob": "*.c" }),
            ),
            (Tool::Find, json!(r#"{"glob": "*.c", "path": null}"#), json!({ "pattern": "*.c" })),
            (
                Tool::Bash,
                json!({ "cmd": ["echo", "a b"], "timeout": "1.5", "description": "greets" }),
                json!({ "command": "echo 'a b'", "timeout": 1.5 }),
            ),
        ] {
            assert_eq!(take(tool, given), Ok(Arguments { values: meant, note: None }));
        }
    }

    #[test]
    fn what_is_unclear_is_refused_by_name() {
        for (tool, given, why) in [
            (Tool::Bash, json!({ "command": "rm a", "cwd": "b" }), "no argument `cwd` (start the"),
            (Tool::Write, json!({ "path": "a", "content": "", "append": true }), "`append`"),
            (Tool::Write, json!({ "path": "a", "content": { "a": 1 } }), "content must be text"),
            (Tool::Write, json!({ "path": "a", "content": 1.10 }), "content must be text"),
            (Tool::Read, json!({ "path": "a", "file": "b" }), "path is given twice"),
            (
                Tool::Read,
                json!({ "paht": "a" }),
                "path is missing, and read has no argument `paht` (did",
            ),
            (
                Tool::Read,
                json!({ "path": "a", "limit": 1.5 }),
                "limit must be a whole number from 1",
            ),
            (Tool::Grep, json!({ "pattern": "a", "outputMode": "all" }), "one of content, "),
            (Tool::Grep, json!(["a"]), "must be a JSON object"),
        ] {
            let refusal = take(tool, given).unwrap_err();
            assert!(refusal.contains(why), "{refusal}");
        }
    }

    #[test]
    fn a_tool_that_reads_says_what_it_ignored() {
        let taken = take(Tool::Grep, json!({ "pattern": "a", "-c": true, "-v": true })).unwrap();
        assert_eq!(taken.values, json!({ "pattern": "a" }));
        assert!(
            taken.note.unwrap().starts_with("Ignored: grep has no argument `-c`, `-v`; it takes")
        );
    }

    #[test]
    fn every_argument_has_a_type_that_is_understood() {
        for tool in Tool::KNOWN {
            for (name, property) in tool.schema()["properties"].as_object().unwrap() {
                let sample = words(property).map_or("1", |words| words[0]);
                assert!(convert(name, property, sample.into()).is_some(), "{name}: {property}");
            }
        }
    }
}
