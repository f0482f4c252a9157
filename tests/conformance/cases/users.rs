//! Sessions as another user.

use super::prelude::*;

cases! {
    "USR-1" commands_and_files_are_the_users,
    "USR-2" only_a_known_user_is_taken_and_only_root_can_be_another,
    "USR-3" no_user_is_offered_without_full_control,
    "USR-4" a_closed_working_directory_stops_only_what_needs_it,
}

const OPEN: &str = "x.session.open";
/// A uid and a gid that no account is likely to have.
const STRANGER: &str = "54321:54322";

fn own_uid(host: &Host) -> u64 {
    number(&host.device["boundary"]["identity"]["uid"])
}

fn as_root(lab: &Lab) -> Check<Host> {
    let mut host = lab.session()?;
    host.needs(OPEN)?;
    skip_unless(own_uid(&host) == 0, "only root can be another user").map(|()| host)
}

fn become_user(host: &mut Host, user: &str, directory: &str) -> Check {
    let open = json!({ "user": user, "working_directory": directory });
    host.descriptor = host.ok(OPEN, open)?["descriptor"].take();
    host.session = text(&host.descriptor["session_id"]);
    host.ok("environment.readiness", json!({})).map(drop)
}

fn commands_and_files_are_the_users(lab: &Lab) -> Check {
    let mut host = as_root(lab)?;
    let roots = host.session.clone();
    let account = host.sh("awk -F: '$3 > 0 { print $1, $3, $4, $6; exit }' /etc/passwd")?;
    let name = account.split(' ').next().unwrap_or_default();
    become_user(&mut host, name, "/")?;
    host.prints(host.script("echo $USER $(id -u) $(id -g) $HOME"), &account)?;

    become_user(&mut host, STRANGER, "/")?;
    host.same(&host.descriptor["boundary"]["identity"], json!({ "uid": 54321, "gid": 54322 }))?;
    host.prints(host.script("echo $(id -G) $HOME ${USER-none}"), "54322 / none\n")?;
    let folder = host.sh("mktemp -d /tmp/eip-conformance-XXXXXX")?;
    host.folder = folder.trim().into();
    let checked = (|| {
        host.save("f", "mine")?;
        let owner = format!("cd {}; find f -user 54321 -group 54322", host.folder);
        host.prints(host.script(&owner), "f\n")?;
        host.sh(&format!("chmod 0 {}", host.spelled("f")))?;
        let denied = json!({ "safe_detail": "permission_denied" });
        host.refuses("file.read_text", host.page("f", json!({})), denied)?;
        host.session = roots;
        host.reads("f", "mine")
    })();
    checked.and(host.sh(&format!("rm -rf {}", host.folder)).map(drop))
}

fn only_a_known_user_is_taken_and_only_root_can_be_another(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let unknown =
        json!({ "error_type": "invalid_params", "field": "user", "safe_detail": "not_found" });
    for user in ["no-such-user", "0:no-such-group", ":0", "-1", "4294967295", "1:4294967295"] {
        host.refuses(OPEN, json!({ "user": user }), unknown.clone())?;
    }
    let own = own_uid(&host);
    let ordinary = json!({ "descriptor": { "boundary": host.device["boundary"] } });
    host.gives(OPEN, json!({ "user": own.to_string() }), ordinary)?;
    if own != 0 {
        let denied = json!({ "error_type": "denied", "safe_detail": "permission_denied" });
        host.refuses(OPEN, json!({ "user": "0" }), denied)?;
    }
    Ok(())
}

fn no_user_is_offered_without_full_control(lab: &Lab) -> Check {
    lab.session()?.needs(OPEN)?;
    let mut host = lab.session_with(json!({ "full_control": false }))?;
    let is_offered = host.offers(OPEN)?;
    host.same(is_offered, false)?;
    let sent = host.send_anyway(OPEN, json!({ "user": "0" }));
    host.answers(&sent, error("unsupported")).map(drop)
}

fn a_closed_working_directory_stops_only_what_needs_it(lab: &Lab) -> Check {
    let mut host = as_root(lab)?;
    host.prepare("mkdir -p closed/inner; chmod 700 closed")?;
    let closed = host.spelled("closed/inner");
    become_user(&mut host, STRANGER, &closed)?;
    let denied = json!({ "field": "cwd", "safe_detail": "permission_denied" });
    host.refuses("x.process.start", host.script(":"), denied)?;
    host.prints(host.script_with("pwd", json!({ "cwd": { "path": "/" } })), "/\n")
}
