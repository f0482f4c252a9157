//! This machine's Docker engine, an image of busybox alone, and a relay that breaks requests.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use crate::rig::listen;

const BUSYBOX: &str = "/bin/busybox";
static IMAGE: OnceLock<String> = OnceLock::new();

pub(crate) fn is_available() -> bool {
    static ANSWERS: LazyLock<bool> = LazyLock::new(|| {
        let is_static =
            Command::new("ldd").arg(BUSYBOX).output().is_ok_and(|ldd| !ldd.status.success());
        is_static
            && std::fs::exists(BUSYBOX).unwrap()
            && Command::new("docker")
                .arg("version")
                .output()
                .is_ok_and(|docker| docker.status.success())
    });
    *ANSWERS
}

#[track_caller]
pub(crate) fn docker(arguments: &[&str]) -> String {
    let output = Command::new("docker").args(arguments).output().unwrap();
    assert!(
        output.status.success(),
        "docker {arguments:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// `/bin` and nothing else: no libc, no `/tmp`, no `/etc/passwd`. `mark` names one more link.
pub(crate) fn layer(mark: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_dir("bin", "/usr/bin").unwrap();
    archive.append_path_with_name(BUSYBOX, "bin/busybox").unwrap();
    let applets =
        String::from_utf8(Command::new(BUSYBOX).arg("--list").output().unwrap().stdout).unwrap();
    for applet in applets.lines().filter(|&applet| applet != "busybox").chain([mark]) {
        let mut link = tar::Header::new_gnu();
        link.set_entry_type(tar::EntryType::Symlink);
        link.set_size(0);
        archive.append_link(&mut link, format!("bin/{applet}"), "busybox").unwrap();
    }
    archive.into_inner().unwrap()
}

fn import(name: &str) {
    let mut import = Command::new("docker");
    let mut import = import
        .args(["import", "-", name])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    import.stdin.take().unwrap().write_all(&layer("local")).unwrap();
    assert!(import.wait().unwrap().success());
}

pub(crate) fn image() -> &'static str {
    IMAGE.get_or_init(|| {
        let name = format!("eiptest-busybox:{}", std::process::id());
        import(&name);
        name
    })
}

pub(crate) fn remove_image() {
    IMAGE.get().inspect(|image| _ = Command::new("docker").args(["rmi", image]).output());
}

pub(crate) fn containers(environment_id: &str) -> Vec<String> {
    docker(&["ps", "-aq", "--filter", &format!("name=^a13n-{environment_id}")])
        .lines()
        .map(String::from)
        .collect()
}

pub(crate) fn remove_containers(environment_id: &str) {
    containers(environment_id).iter().for_each(|id| drop(docker(&["rm", "-f", id])));
}

/// Cuts a connection when the engine sends a chosen text, which is then not passed on.
pub(crate) struct Relay {
    pub(crate) host: String,
    watch: Arc<Watch>,
}

#[derive(Default)]
struct Watch {
    cut_at: Mutex<Option<&'static str>>,
    awaited: Mutex<Option<&'static str>>,
    cut_all: tokio::sync::Notify,
}

impl Relay {
    pub(crate) async fn start() -> Self {
        let (listener, address) = listen().await;
        let watch = Arc::<Watch>::default();
        let relay = Self { host: format!("tcp://{address}"), watch: watch.clone() };
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(Self::join(near, watch.clone()));
            }
        });
        relay
    }

    async fn join(mut near: TcpStream, watch: Arc<Watch>) {
        let socket = std::env::var("DOCKER_HOST").unwrap_or("unix:///var/run/docker.sock".into());
        let mut far = UnixStream::connect(socket.trim_start_matches("unix://")).await.unwrap();
        near.set_nodelay(true).unwrap();
        let ((mut near_in, mut near_out), (mut far_in, mut far_out)) = (near.split(), far.split());
        let replies = async {
            let mut piece = vec![0; 1 << 16];
            while let Ok(len @ 1..) = far_in.read(&mut piece).await {
                let is_in = |text: &mut &str| {
                    piece[..len].windows(text.len()).any(|found| found == text.as_bytes())
                };
                watch.awaited.lock().take_if(is_in);
                if watch.cut_at.lock().take_if(is_in).is_some()
                    || near_out.write_all(&piece[..len]).await.is_err()
                {
                    return;
                }
            }
        };
        tokio::select! {
            _ = tokio::io::copy(&mut near_in, &mut far_out) => {}
            () = replies => {}
            () = watch.cut_all.notified() => {}
        }
    }

    pub(crate) fn cut_at(&self, text: &'static str) {
        *self.watch.cut_at.lock() = Some(text);
    }

    pub(crate) fn has_cut(&self) -> bool {
        self.watch.cut_at.lock().is_none()
    }

    pub(crate) fn cut_all(&self) {
        self.watch.cut_all.notify_waiters();
    }

    pub(crate) async fn until_it_passes(&self, text: &'static str) {
        *self.watch.awaited.lock() = Some(text);
        crate::rig::until(|| self.watch.awaited.lock().is_none()).await;
    }
}
