//! The user that one Session asks to run as.

use eip_spec::types::{Boundary, Identity, SecretText};
use eip_spec::{Cause, Error, ErrorType};

use super::boundary::keys_for_a_worker;
use super::{Confined, Keys, Settings};
use crate::base::Outcome;
use crate::sys::confine::{Confinement, User};
use crate::sys::{self, Account};

impl Settings {
    /// Whether a Session may ask for a user. It could then do all that anyway, with a command.
    pub(crate) fn offers_users(&self) -> bool {
        self.keys.full_control && self.confined.is_none() && !self.keys.execution.fixes_user()
    }

    /// What a worker needs to be the user `asked` for, unless that is the daemon's own. It reads files.
    pub(crate) fn as_user(&self, asked: &str) -> Outcome<Option<Confined>> {
        let (name, group) = asked.split_once(':').unwrap_or((asked, ""));
        let (user, account) = look_up(name, group)?;
        let own = sys::identity();
        if user.uid == own.uid && (group.is_empty() || user.gid == own.gid) {
            return Ok(None);
        }
        if let Some(lack) = sys::confine::why_no_other_user() {
            let why = format!("cannot run as `{asked:.64}`: {lack}");
            return Err(refusal(ErrorType::Denied, Cause::PermissionDenied, why));
        }

        // The entrypoint and the login profile have run, and the worker inherits what they set.
        let mut keys = Keys {
            entrypoint: Vec::new(),
            login_profile: false,
            ..keys_for_a_worker(&self.keys, &self.working_directory)
        };
        let mut variables = match &self.execution {
            Some(execution) if keys.inherit_environment != Some(false) => {
                execution.inherited.clone()
            }
            // The worker still needs `PATH`, to find programs.
            _ => crate::base::environment::inherited(),
        };
        let home = account.as_ref().map(|it| &*it.home).filter(|home| !home.is_empty());
        let login = account.as_ref().map(|it| &*it.name);
        for (name, value) in [("HOME", home.or(Some("/"))), ("USER", login), ("LOGNAME", login)] {
            variables.remove(name);
            keys.environment.remove(name);
            keys.environment.extend(value.map(|value| (name.into(), SecretText(value.into()))));
        }
        let identity = Some(Identity::new(user.uid, user.gid));
        let boundary = Boundary { identity, ..self.boundary.clone() }.sealed();
        Ok(Some(Confined::new(Confinement::only_as(user), boundary, &keys, variables)))
    }
}

/// As Docker does. A number needs no account, and a `group` takes the place of all the account's groups.
fn look_up(name: &str, group: &str) -> Outcome<(User, Option<Account>)> {
    // To the kernel, the highest number means "leave it as it is".
    let number = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);
    let unknown = |file, kind, name: &str| {
        let why = format!("{file} has no {kind} `{name:.64}`; add it first, or give a number");
        refusal(ErrorType::InvalidParams, Cause::NotFound, why)
    };
    let account = number(name).map_or_else(|| Account::named(name), Account::of);
    let uid = account.as_ref().map(|account| account.uid).or(number(name));
    let uid = uid.ok_or_else(|| unknown("/etc/passwd", "user", name))?;
    let (gid, others) = match (group, &account) {
        ("", Some(account)) => (account.gid, account.groups()),
        ("", None) => (0, Vec::new()),
        _ => {
            let gid = number(group).or_else(|| sys::group_named(group));
            (gid.ok_or_else(|| unknown("/etc/group", "group", group))?, Vec::new())
        }
    };
    Ok((User { uid, gid, groups: [vec![gid], others].concat() }, account))
}

fn refusal(kind: ErrorType, cause: Cause, why: String) -> Error {
    Error::new(kind, why).with_field("user").with_cause(cause)
}
