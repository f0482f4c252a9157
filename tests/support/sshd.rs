//! A real sshd, with keys of its own.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tokio::net::TcpListener;

const PROGRAM: &str = "/usr/sbin/sshd";

/// Its folder is the home of whoever logs in. It holds `config`, the key `user`, and `log`.
#[derive(Clone, Debug)]
pub struct Sshd(PathBuf);

impl Sshd {
    /// Whether this machine has what it needs.
    pub fn is_available() -> bool {
        [PROGRAM, "/run/sshd"].iter().all(|path| Path::new(path).exists())
    }

    /// Makes the folder. `settings` are further lines for `config`.
    pub fn new(folder: &Path, settings: &str) -> Self {
        fs::create_dir(folder).unwrap();
        for key in ["host", "user"] {
            let mut keygen = Command::new("ssh-keygen");
            keygen.args(["-qted25519", "-N", "", "-f"]).arg(folder.join(key));
            assert!(keygen.status().unwrap().success());
        }
        let at = folder.display();
        let server = format!(
            "HostKey {at}/host\nAuthorizedKeysFile {at}/user.pub\nStrictModes no\n\
             SetEnv XDG_CACHE_HOME={at} HOME={at}\n{settings}\n"
        );
        let client = format!(
            "#!/bin/sh\nexec ssh -F none -i {at}/user -oIdentitiesOnly=yes -oHostKeyAlias=rig -oUserKnownHostsFile={at}/known \"$@\"\n"
        );
        let known = format!("rig {}", fs::read_to_string(folder.join("host.pub")).unwrap());
        for (name, text) in [("config", server), ("client", client), ("known", known)] {
            fs::write(folder.join(name), text).unwrap();
        }
        fs::set_permissions(folder.join("client"), PermissionsExt::from_mode(0o700)).unwrap();
        Self(folder.into())
    }

    /// An `ssh` that knows the keys.
    pub fn client(&self) -> String {
        format!("{}/client", self.0.display())
    }

    /// As inetd does, so that the port is ours from the start. Every login ends with the runtime.
    pub async fn serve(self, listener: TcpListener) {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let socket = socket.into_std().unwrap();
            let end = || OwnedFd::from(socket.try_clone().unwrap());
            let mut sshd = tokio::process::Command::new(PROGRAM);
            sshd.arg("-if").arg(self.0.join("config")).arg("-E").arg(self.0.join("log"));
            let mut sshd = sshd.stdin(end()).stdout(end()).stderr(Stdio::null()).spawn().unwrap();
            let socket = ShutOnDrop(socket);
            tokio::spawn(async move {
                let _socket = socket;
                sshd.wait().await
            });
        }
    }
}

/// Or a client that keeps its connection would outlast the test.
struct ShutOnDrop(std::net::TcpStream);

impl Drop for ShutOnDrop {
    fn drop(&mut self) {
        _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}
