//! Settings from four places. A flag beats a variable, which beats `A13N_ENVD_CONFIG_JSON`, which
//! beats the config file.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::args::{Args, Mode};
use super::connect;
use super::folders::Folder;
use super::variables::{Variables, invalid};
use crate::config::{Form, ROWS};
use crate::{Config, Error};

fn read_variable(text: String, form: Form) -> Result<Value, &'static str> {
    match (form, &*text) {
        (Form::Path | Form::Text, _) => Ok(text.into()),
        (Form::Number, _) => {
            text.parse::<u64>().map(Value::from).map_err(|_| "must be a whole number")
        }
        (Form::Bool, "true" | "1") => Ok(true.into()),
        (Form::Bool, "false" | "0") => Ok(false.into()),
        (Form::Bool, _) => Err("must be true, false, 1 or 0"),
    }
}

/// The keys of a config file that say all that the four places do.
pub(super) fn keys(args: &Args, variables: &mut Variables) -> Result<Value, Error> {
    keys_with(args, args.config_json.as_deref(), variables)
}

/// The same, with another `--config-json`.
pub(super) fn keys_with(
    args: &Args,
    inline: Option<&str>,
    variables: &mut Variables,
) -> Result<Value, Error> {
    let mut keys = Value::Object(Map::new());
    if let Some(path) = &args.config {
        merge(
            &mut keys,
            read_file(path).map_err(Error::during(format_args!("config file {path:?}")))?,
        );
    }
    if let Some(text) = variables.take("CONFIG_JSON") {
        merge(&mut keys, parse(&text).map_err(|cause| invalid("CONFIG_JSON", cause))?);
    }
    if let Some(text) = inline {
        merge(&mut keys, parse(text).map_err(Error::during("--config-json"))?);
    }
    for row in ROWS {
        let Some((name, form)) = row.variable else { continue };
        let variable = variables.take(name).map(|text| read_variable(text, form)).transpose();
        let variable = variable.map_err(|cause| invalid(name, cause))?;
        if let Some(value) = args.settings.0.get(name).cloned().or(variable) {
            merge(&mut keys, row.key.rsplit('.').fold(value, |inner, key| json!({ key: inner })));
        }
    }

    let says_which_commands =
        ["full_control", "trusted_executable_roots", "shell_profiles", "allowed_executables"]
            .iter()
            .any(|&key| keys.get(key).is_some());
    if let Some(Mode::Connect(connect)) = &args.mode {
        let state = keys["installation_state_directory"].as_str();
        let state = state.map(eip_settings::expand_home).transpose();
        let state = state.map_err(Error::during("the state directory"))?;
        let instance = connect::instance_folder(connect, state.as_deref())?;
        keys["installation_state_directory"] = instance.to_string_lossy().into();
        if keys.get("monitoring").is_none() {
            keys["monitoring"] = json!({});
        }
        if connect.full_control {
            keys["full_control"] = true.into();
        }
    } else if args.mode.is_some() && !says_which_commands {
        merge(&mut keys, json!({ "full_control": true }));
    }
    Ok(keys)
}

pub(super) fn config(args: &Args, variables: &mut Variables) -> Result<Config, Error> {
    let mut config = Config::from_json(keys(args, variables)?)?;
    if let Some(Mode::Resident { folders, identity_in }) = &args.mode {
        if let Some(folder) = identity_in {
            config.keep_identity_in(folder.clone());
        }
        config.give_a_home_to_a_stranger();
        config.serve_log(Folder(folders[0].clone()).log());
        return Ok(config.runtime_dir(folders[0].join("runtime")));
    }
    match variables.path("RUNTIME_DIR")? {
        Some(runtime) => {
            config.keep_identity_in(runtime.with_extension("state"));
            config = config.runtime_dir(runtime);
        }
        None if let (Some(Mode::Connect(connect)), Some(instance)) =
            (&args.mode, config.state_directory()) =>
        {
            let runtime = connect::host_folder(connect, instance)?.join("runtime");
            config = config.runtime_dir(runtime);
        }
        None if args.mode.is_none() => {
            let cause = "is required without a subcommand; to try envd by hand, run `envd serve`";
            return Err(invalid("RUNTIME_DIR", cause));
        }
        // Whoever starts a daemon on stdio knows which one it is, and needs no lasting id.
        None if matches!(args.mode, Some(Mode::Stdio)) => {}
        None => config.keep_identity_in(user_state_directory()?),
    }
    Ok(config)
}

pub(super) fn user_state_directory() -> Result<PathBuf, Error> {
    let absolute =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    (absolute("XDG_STATE_HOME").or_else(|| {
        Some(absolute("HOME").or_else(crate::sys::home_directory)?.join(".local/state"))
    }))
    .map(|state| state.join("envd"))
    .ok_or_else(|| Error("there is no folder to keep state in; set XDG_STATE_HOME".into()))
}

fn read_file(path: &Path) -> Result<Value, String> {
    parse(&eip_settings::read_text(path, 1 << 20).map_err(|cause| cause.to_string())?)
}

fn parse(text: &str) -> Result<Value, String> {
    match eip_settings::parse_json(text).map_err(|cause| cause.to_string())? {
        Value::Object(keys) => Ok(keys.into()),
        _ => Err("it must be a JSON object".into()),
    }
}

/// Objects merge key by key. Anything else replaces.
fn merge(lower: &mut Value, upper: Value) {
    match (lower, upper) {
        (Value::Object(lower), Value::Object(upper)) => {
            for (key, value) in upper {
                merge(lower.entry(key).or_insert(Value::Null), value);
            }
        }
        (lower, upper) => *lower = upper,
    }
}
