//! From a request to exactly what will be executed.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use eip_settings::in_words;
use eip_spec::types::*;
use eip_spec::{Cause, Error, ErrorType, RetryHint};

use super::stdin::Feed;
use crate::base::environment;
use crate::base::{Outcome, millis};
use crate::config::{Execution, Profile};
use crate::methods::{Controlled, Resources};
use crate::sys::is_executable_file;
use crate::sys::keeper::Launch;

const MAX_ARGUMENTS: usize = 1024;
const MAX_ARGUMENT_BYTES: usize = 1 << 20;
const MAX_VARIABLES: usize = 1024;
const MAX_ENVIRONMENT_BYTES: usize = 2 << 20;
/// The kernel's limit on one argument, less its NUL.
const MAX_SINGLE_ARGUMENT_BYTES: usize = (128 << 10) - 1;

pub(super) struct Plan {
    pub(super) launch: Launch,
    pub(super) wall_time: Duration,
    pub(super) feed: Feed,
    pub(super) rules: Rules,
}

/// Whose rules a start follows.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rules {
    /// Those of EIP 0.3: an error repeats the name of what is missing.
    Standard,
    /// Those of `x.process.start`: an error has a cause, and the request's `PATH` counts.
    Extended,
}

impl Rules {
    /// Takes the cause out of the kernel's refusal, if these rules give none.
    pub(super) fn censor(self, mut error: Error) -> Error {
        error.data.safe_detail.take_if(|_| self == Self::Standard);
        error
    }
}

/// A person reads `why`, and so it does not name the `field`.
fn invalid(field: &str, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorType::InvalidParams, why.to_string()).with_field(field)
}

/// Something that the request names is not there, or cannot be used.
fn unusable(
    rules: Rules,
    field: &str,
    as_sent: &str,
    cause: Option<Cause>,
    why: impl std::fmt::Display,
) -> Error {
    let error = Error::new(ErrorType::Denied, format!("{as_sent:.512}: {why}")).with_field(field);
    match rules {
        Rules::Standard => {
            error.with_hint(RetryHint::AfterRefresh).with_detail(format!("{as_sent:.1024}"))
        }
        Rules::Extended => error.with_cause(cause),
    }
}

/// Looks at the filesystem, so it may block.
pub(super) fn plan(resources: &Resources, request: CommandRequest, rules: Rules) -> Outcome<Plan> {
    let execution = (resources.common.settings.execution.as_ref())
        .ok_or_else(|| Error::new(ErrorType::Unsupported, "this Device runs no commands"))?;
    let CommandRequest { command, cwd, mut environment, limits, initial_stdin, keep_stdin_open } =
        request;
    let initial = initial_stdin.unwrap_or_default().0;
    let longest = resources.limits().max_operation_duration_ms;
    if limits.process_count.is_some() && !resources.common.limits_processes() {
        let why = "this Device cannot limit a command's process count";
        return Err(Error::new(ErrorType::Unsupported, why).with_field("process_count"));
    }
    check_limits(&limits, longest, initial.len())?;
    check_changes(&environment)?;
    if let Some(allowed) = &execution.allowed_variables
        && let Some(name) =
            environment.set.keys().chain(&environment.unset).find(|name| !allowed.contains(name))
    {
        let why = format!("`{name:.64}` is not one of the allowed variables");
        return Err(Error::new(ErrorType::Denied, why).with_field("environment"));
    }
    let fixed = resources.egress.lock().as_ref().map(Controlled::variables).unwrap_or_default();
    add_fixed(&mut environment, fixed, execution)?;

    let directory = find_directory(resources, cwd.as_ref(), rules);
    let mut own_path = None;
    if rules == Rules::Extended {
        // A bad folder is told first, since a program may be missing only because of it.
        let directory = directory.as_ref().map_err(Error::clone)?;
        own_path = (environment.set.get("PATH").filter(|_| execution.full_control))
            .map(|path| path.split(':').map(|folder| directory.join(folder)).collect::<Vec<_>>());
    }
    let (arguments, profile) = match command {
        CommandSpec::Argv { executable_spec, arguments } => {
            let roots = own_path.as_ref().unwrap_or(&execution.roots);
            let program = find_program(execution, roots, &executable_spec, rules)?.into_os_string();
            ([program].into_iter().chain(arguments.into_iter().map(OsString::from)).collect(), None)
        }
        CommandSpec::Shell { profile_id, script, login } => {
            let profile = find_profile(execution, &profile_id)?;
            (shell_arguments(profile, &script, login)?, Some(profile))
        }
    };
    let directory = directory?;
    let launch = Launch {
        environment: variables(execution, profile, &directory, &environment)?,
        directory: c_string("cwd", directory.into_os_string())?,
        arguments: (arguments.into_iter().map(|text| c_string("command", text)))
            .collect::<Outcome<_>>()?,
        cpu_seconds: limits.cpu_time_ms.map(|ms| ms.div_ceil(1000).min(u32::MAX.into())),
        memory_bytes: limits.memory_bytes,
        process_count: limits.process_count,
        has_terminal: false,
    };
    let feed = Feed { initial, keep_open: keep_stdin_open, limit: limits.stdin_bytes };
    Ok(Plan { launch, wall_time: millis(limits.wall_time_ms.unwrap_or(longest)), feed, rules })
}

/// Adds the variables of a gateway. Java's is a list of options, so others may follow ours.
fn add_fixed(
    changes: &mut CommandEnvironment,
    fixed: BTreeMap<String, String>,
    execution: &Execution,
) -> Outcome<()> {
    for (name, mut value) in fixed {
        if name == "JAVA_TOOL_OPTIONS" {
            let configured = execution.environment.get(&name).map(|it| &*it.0);
            let inherited = execution.inherited.get(&name).and_then(|it| it.to_str());
            let others = changes.set.get(&name).map(|it| &**it).or(configured).or(inherited);
            value.extend(others.into_iter().flat_map(|it| [" ", it]));
        } else if changes.set.contains_key(&name) || changes.unset.contains(&name) {
            let why = format_args!("`{name}` is set by the gateway, and cannot be changed");
            return Err(invalid("environment", why));
        }
        changes.set.insert(name, value);
    }
    Ok(())
}

fn find_directory(resources: &Resources, cwd: Option<&FilePath>, rules: Rules) -> Outcome<PathBuf> {
    let asked = cwd.map_or(resources.working_directory.as_str(), FilePath::as_str);
    // Either ending makes a file an error. The dot does so for a closed folder too.
    let inside = Path::new(asked).join(if rules == Rules::Extended { "." } else { "" });
    let found = resources.fence.target(&inside).and_then(|directory| {
        fs::metadata(&*directory)?;
        fs::canonicalize(&*directory)
    });
    found.map_err(|failure| {
        let refusal = failure.get_ref().and_then(|inner| inner.downcast_ref::<Error>());
        let cause = refusal.map_or_else(|| Cause::of(&failure), Error::cause);
        let why = format_args!("not a usable working directory: {}", in_words(&failure));
        unusable(rules, "cwd", asked, cause, why)
    })
}

fn c_string(field: &str, text: OsString) -> Outcome<CString> {
    CString::new(text.into_encoded_bytes())
        .map_err(|_| invalid(field, "a command cannot contain a NUL character"))
}

fn check_limits(limits: &CommandLimits, longest: u64, initial_stdin: usize) -> Outcome<()> {
    let &CommandLimits { wall_time_ms, stdin_bytes, process_count, memory_bytes, cpu_time_ms } =
        limits;
    let given = [
        ("wall_time_ms", wall_time_ms),
        ("stdin_bytes", stdin_bytes),
        ("process_count", process_count),
        ("memory_bytes", memory_bytes),
        ("cpu_time_ms", cpu_time_ms),
    ];
    if let Some((field, _)) = given.into_iter().find(|&(_, limit)| limit == Some(0)) {
        return Err(invalid(field, "a command's limit cannot be zero"));
    }
    if wall_time_ms.is_some_and(|ms| ms > longest) {
        return Err(invalid(
            "wall_time_ms",
            format_args!(
                "a command may run for at most {:?} here (max_operation_duration_ms)",
                millis(longest)
            ),
        ));
    }
    if stdin_bytes.is_some_and(|most| initial_stdin as u64 > most) {
        return Err(invalid(
            "initial_stdin",
            "the input is longer than the command's limit for it",
        ));
    }
    Ok(())
}

fn check_changes(CommandEnvironment { set, unset }: &CommandEnvironment) -> Outcome<()> {
    let changes = || {
        set.iter().map(|(name, value)| (name, &**value)).chain(unset.iter().map(|name| (name, "")))
    };
    let bytes: usize = changes().map(|(name, value)| name.len() + value.len()).sum();
    if set.len() + unset.len() > MAX_VARIABLES || bytes > MAX_ENVIRONMENT_BYTES {
        let cause = format_args!(
            "a command takes at most {MAX_VARIABLES} variables, of {MAX_ENVIRONMENT_BYTES} bytes in all"
        );
        return Err(invalid("environment", cause));
    }
    changes()
        .try_for_each(|(name, value)| environment::check(name, value))
        .map_err(|cause| invalid("environment", cause))
}

/// The standard methods promise these bounds. An extension has only the kernel's.
pub(super) fn check_standard_bounds(command: &CommandSpec) -> Outcome<()> {
    let CommandSpec::Argv { arguments, .. } = command else { return Ok(()) };
    let bytes: usize = arguments.iter().map(String::len).sum();
    if arguments.len() > MAX_ARGUMENTS || bytes > MAX_ARGUMENT_BYTES {
        let cause = format_args!(
            "a command takes at most {MAX_ARGUMENTS} arguments, of {MAX_ARGUMENT_BYTES} bytes in all"
        );
        return Err(invalid("arguments", cause));
    }
    Ok(())
}

/// The path is not resolved: a virtual environment's `python` finds its home by that spelling.
fn find_program(
    execution: &Execution,
    roots: &[PathBuf],
    executable: &Executable,
    rules: Rules,
) -> Outcome<PathBuf> {
    const FIELD: &str = "executable_spec";
    const NOT_EXECUTABLE: &str = "is not executable; `chmod +x` makes it so";
    let forbidden = |asked, why| unusable(rules, FIELD, asked, Some(Cause::PermissionDenied), why);
    if let Some(allowed) = &execution.allowed_executables {
        let real = |path: &Path| fs::canonicalize(path).ok();
        let (asked, found) = match executable {
            Executable::Name { name } => {
                (&**name, allowed.iter().find(|program| program.file_name() == Some(name.as_ref())))
            }
            // The allowed spelling runs: a program may act by the name that it is called by.
            Executable::Path { path } => {
                let asked = Path::new(path.as_str());
                let mut same =
                    allowed.iter().filter(|program| program.file_name() == asked.file_name());
                (
                    path.as_str(),
                    same.find(|program| {
                        real(program).is_some_and(|program| Some(program) == real(asked))
                    }),
                )
            }
        };
        return found
            .cloned()
            .ok_or_else(|| forbidden(asked, "not one of the allowed executables"));
    }
    match executable {
        Executable::Path { path } if is_executable_file(path.as_str().as_ref()) => {
            Ok(path.as_str().into())
        }
        Executable::Path { path } => Err(match fs::metadata(path.as_str()) {
            Ok(info) if info.is_dir() => forbidden(path.as_str(), "is a folder, and not a program"),
            Ok(_) => forbidden(path.as_str(), NOT_EXECUTABLE),
            Err(failure) => {
                unusable(rules, FIELD, path.as_str(), Cause::of(&failure), in_words(&failure))
            }
        }),
        Executable::Name { name } => {
            if matches!(&**name, "" | "." | "..") || name.contains(['/', '\\', ':', '\0']) {
                return Err(invalid(
                    FIELD,
                    format_args!(
                        "{name:.128?} is not the name of a program; give its path, or run it in a shell"
                    ),
                ));
            }
            let stays_inside = |program: &Path, root: &Path| {
                let resolved = fs::canonicalize(program).ok().zip(fs::canonicalize(root).ok());
                resolved.is_some_and(|(program, root)| program.starts_with(root))
            };
            let mut files = roots
                .iter()
                .filter_map(|root| {
                    let file = root.join(name);
                    (file.is_file() && (execution.full_control || stays_inside(&file, root)))
                        .then_some(file)
                })
                .peekable();
            let is_there = files.peek().is_some();
            files.find(|file| is_executable_file(file)).ok_or_else(|| match rules {
                Rules::Extended if is_there => forbidden(name, NOT_EXECUTABLE),
                _ => unusable(rules, FIELD, name, Some(Cause::NotFound), "command not found"),
            })
        }
    }
}

fn find_profile<'a>(execution: &'a Execution, id: &str) -> Outcome<&'a Profile> {
    execution.profiles.iter().find(|profile| profile.profile_id == id).ok_or_else(|| {
        let known: Vec<_> = execution.profiles.iter().map(|profile| &profile.profile_id).collect();
        let why = format!("there is no shell profile `{id:.128}`; this Device has {known:?}");
        Error::new(ErrorType::Unsupported, why).with_field("profile_id")
    })
}

fn shell_arguments(profile: &Profile, script: &str, login: bool) -> Outcome<Vec<OsString>> {
    if login && !profile.allow_login_mode {
        return Err(invalid("login", "this profile has no login mode (allow_login_mode)"));
    }
    let most = profile.max_script_bytes;
    if script.len() as u64 > most {
        return Err(invalid(
            "script",
            format_args!("a script may have at most {most} bytes (max_script_bytes)"),
        ));
    }
    let shell = &profile.native_executable;
    let mut arguments = vec![shell.into()];
    arguments.extend(profile.fixed_arguments.iter().map(OsString::from));
    if login {
        // Bash takes its long options only before any short one.
        let long = profile
            .fixed_arguments
            .iter()
            .take_while(|word| matches!(word.as_str(), "--noprofile" | "--norc" | "--posix"));
        arguments.insert(1 + long.count(), "-l".into());
    }
    let is_posix_shell = (shell.file_name().and_then(OsStr::to_str)).is_some_and(|name| {
        matches!(name, "sh" | "ash" | "bash" | "dash" | "ksh" | "mksh" | "zsh")
    });
    if script.len() <= MAX_SINGLE_ARGUMENT_BYTES || !is_posix_shell {
        arguments.push(script.into());
        return Ok(arguments);
    }
    // Too long for one argument. The shell joins the pieces, and forgets them before it starts.
    let (mut pieces, mut rest) = (Vec::new(), script);
    while !rest.is_empty() {
        let piece;
        (piece, rest) = rest.split_at(rest.floor_char_boundary(MAX_SINGLE_ARGUMENT_BYTES));
        pieces.push(OsString::from(piece));
    }
    let joined: String = (1..=pieces.len()).map(|n| format!("${{{n}}}")).collect();
    arguments.extend([format!("eval \"set --; {joined}\"").into(), shell.into()]);
    arguments.extend(pieces);
    Ok(arguments)
}

fn variables(
    execution: &Execution,
    profile: Option<&Profile>,
    directory: &Path,
    changes: &CommandEnvironment,
) -> Outcome<Vec<CString>> {
    let roots = profile.map_or(&execution.roots, |profile| &profile.executable_search_roots);
    let path = std::env::join_paths(roots).ok().filter(|_| {
        !execution.full_control && (execution.allowed_executables.is_none() || !roots.is_empty())
    });
    let base = profile.into_iter().flat_map(|profile| &profile.safe_base_environment);

    let mut variables: BTreeMap<&str, &OsStr> = BTreeMap::new();
    variables.extend(execution.inherited.iter().map(|(name, value)| (&**name, &**value)));
    variables.extend(base.map(|(name, value)| (&**name, value.as_ref())));
    variables.extend(path.as_deref().map(|path| ("PATH", path)));
    variables.extend(execution.environment.iter().map(|(name, value)| (&**name, value.0.as_ref())));
    variables.insert("PWD", directory.as_ref());
    for name in &changes.unset {
        variables.remove(&**name);
    }
    variables.extend(changes.set.iter().map(|(name, value)| (&**name, value.as_ref())));
    (variables.into_iter())
        .map(|(name, value)| c_string("environment", [name.as_ref(), value].join("=".as_ref())))
        .collect()
}
