//! The `command` provider, through a real sshd on loopback.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use serde_json::json;
use tokio::process::Command;

use crate::command_line::{fails, ok};
use crate::rig::*;
use crate::{Suite, cases};

const SSHD: &str = "/usr/sbin/sshd";

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Ssh] => a_url_is_enough, a_tilde_is_the_home_folder_there, any_shell_will_do, a_command_outlives_its_login, any_argv_may_end_in_attach);
}

pub(crate) fn is_available() -> bool {
    [SSHD, "/run/sshd"].iter().all(|path| Path::new(path).exists())
}

/// Gives a client that knows the keys, and the server's URL.
pub(crate) async fn serve(folder: &Path) -> (String, String) {
    fs::create_dir(folder).unwrap();
    for key in ["host", "user"] {
        let mut keygen = Command::new("ssh-keygen");
        assert!(
            keygen
                .args(["-qted25519", "-N", "", "-f"])
                .arg(folder.join(key))
                .status()
                .await
                .unwrap()
                .success()
        );
    }
    let ((listener, address), at) = (listen().await, folder.display());
    let server = format!(
        "HostKey {at}/host\nAuthorizedKeysFile {at}/user.pub\nStrictModes no\nKexAlgorithms curve25519-sha256\n\
         SetEnv XDG_CACHE_HOME={at} HOME={at}\n"
    );
    let client = format!(
        "#!/bin/sh\nexec ssh -F none -i {at}/user -oIdentitiesOnly=yes -oHostKeyAlias=rig -oUserKnownHostsFile={at}/known \"$@\"\n"
    );
    let known = format!("rig {}", fs::read_to_string(folder.join("host.pub")).unwrap());
    for (name, text) in [("config", server), ("client", client), ("known", known)] {
        fs::write(folder.join(name), text).unwrap();
    }
    fs::set_permissions(folder.join("client"), PermissionsExt::from_mode(0o700)).unwrap();
    let config = folder.join("config");
    // As from inetd, so that the port is ours from the start.
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let socket = OwnedFd::from(socket.into_std().unwrap());
            let mut sshd = Command::new(SSHD);
            sshd.arg("-ief").arg(&config).stdin(socket.try_clone().unwrap()).stdout(socket);
            sshd.stderr(Stdio::null()).spawn().unwrap();
        }
    });
    (format!("{at}/client"), format!("ssh://{address}"))
}

async fn a_url_is_enough(rig: &mut Rig) {
    let [client, url] = [0, 2].map(|at| rig.configuration["shell"][at].as_str().unwrap());
    let on = format!("EIP_SSH={client} eip --on {url}");
    let script = format!(
        r#"mkdir 'a b'; {on}"$PWD/a b" run -c 'echo "$SSH_CONNECTION" > from'; cut -d' ' -f1 'a b/from'
        id=$({on} run -d -- sleep 600); {on} ps | grep -c sleep; {on} kill $id"#
    );
    assert_eq!(ok(rig, &script).await, "127.0.0.1\n1\n");
    fails(rig, "eip --on ssh://me:hunter2@127.0.0.1 info", "no password").await;
    fails(rig, "eip --on 'ssh://-oProxyCommand=false' info", "must be ssh://").await;
    fails(rig, &format!("true > ../ssh/user.pub; {on} info"), "Permission denied").await;
}

async fn a_tilde_is_the_home_folder_there(rig: &mut Rig) {
    let [client, url] = [0, 2].map(|at| rig.configuration["shell"][at].as_str().unwrap());
    let on = format!("EIP_SSH={client} eip --on {url}");
    let home = rig.path("ssh");
    let script = format!("mkdir {home:?}/app; {on}/~/app/ run -- pwd; {on}/~ run -- pwd");
    assert_eq!(ok(rig, &script).await, format!("{0}/app\n{0}\n", home.display()));
    fails(rig, &format!("{on}/~other/app info"), "not with `~NAME`").await;
}

async fn any_shell_will_do(rig: &mut Rig) {
    for folder in ["a", "b"] {
        let (home, at) = (rig.path("long".repeat(30)), rig.path(folder));
        let wrapper = format!(
            "mkdir -p {at:?}; cd {at:?}; export XDG_CACHE_HOME={home:?}; tail -f --pid $PPID /dev/null >&2 & eval \"$0\""
        );
        rig.configuration = json!({ "shell": ["sh", "-c", wrapper] });
        let entered = rig.enter().await;
        assert_eq!(sh(entered.session(), "basename $PWD").await.trim(), folder);
        entered.close().await.unwrap();
    }
}

async fn a_command_outlives_its_login(rig: &mut Rig) {
    // The first login leaves the daemon in place, and the last one is the carrier.
    let client = rig.configuration["shell"][0].as_str().unwrap().to_owned();
    let noting = format!("echo $$ > {}; exec {client} \"$@\"", rig.path("work/login").display());
    rig.configuration["shell"] =
        json!(["sh", "-c", noting, "sh", "--", rig.configuration["shell"][2]]);
    let entered = rig.enter().await;
    assert_eq!(
        sh(entered.session(), "kill -9 $(cat login); echo once >> count; cat count").await,
        "once\n"
    );
    entered.close().await.unwrap();
}

async fn any_argv_may_end_in_attach(rig: &mut Rig) {
    let mut argv = rig.configuration["shell"].as_array().unwrap().clone();
    argv.extend([json!(program("envd")), json!("attach --dir"), json!(rig.path("ssh"))]);
    rig.configuration = json!({ "argv": argv });
    let entered = rig.enter().await;
    assert_eq!(sh(entered.session(), "echo ${SSH_CONNECTION%% *}").await, "127.0.0.1\n");
    entered.close().await.unwrap();
    rig.configuration = json!({ "argv": ["sh", "-c", "echo no such machine >&2"] });
    assert!(rig.refusal().await.to_string().contains("no such machine"));
}
