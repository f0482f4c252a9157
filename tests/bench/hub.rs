//! Measures a real hub under many Devices, of which all but one are engines in this process:
//! `cargo run --example hub -- target/release/eip`

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use axum::serve::ListenerExt;
use clap::Parser;
use eip_envd::{Config, Dial, Engine};
use envd_client::hub::{Client, Labels, Presence};
use envd_client::{Host, Session, Token};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::sleep;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Three rounds of pings, and one write of the times of last sight.
const IDLE: Duration = Duration::from_secs(61);

#[derive(Parser)]
struct Args {
    /// With `envd` beside it
    eip: PathBuf,
    #[arg(long, default_value_t = 1000)]
    devices: u32,
    /// How many calls to time on each way
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    calls: u32,
}

struct Hub {
    process: Child,
    address: String,
}

impl Hub {
    async fn start(eip: &Path, state: &Path, address: &str) -> Result<Self> {
        let mut hub = Command::new(eip);
        hub.args(["hub", "serve", "--listen", address]).env("XDG_STATE_HOME", state);
        let mut process =
            hub.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
        let said =
            BufReader::new(process.stdout.take().ok_or("no stdout")?).lines().next_line().await?;
        let address = said.as_deref().and_then(|line| line.split(' ').nth(2));
        Ok(Self {
            process,
            address: address.ok_or("it did not start")?.trim_end_matches('.').into(),
        })
    }

    fn read(&self, file: &str) -> Result<String> {
        Ok(std::fs::read_to_string(format!(
            "/proc/{}/{file}",
            self.process.id().ok_or("it ended")?
        ))?)
    }

    fn kib(&self) -> Result<f64> {
        let status = self.read("status")?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        Ok(line.unwrap_or_default().trim().trim_end_matches(" kB").parse()?)
    }

    /// User and system time, in the kernel's hundredths of a second.
    fn ticks(&self) -> Result<f64> {
        let stat = self.read("stat")?;
        let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        fields.map(|field| Ok(field.parse::<f64>()?)).sum()
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let Args { eip, devices, calls } = Args::parse();
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let folder = tempfile::tempdir()?;
    let mut hub = Hub::start(&eip, folder.path(), "127.0.0.1:0").await?;
    let (client, url) =
        (Client::local(folder.path().join("eip/hub")), format!("ws://{}", hub.address));
    client.list_when_running().await?;
    let empty = hub.kib()?;

    let mut engines = Vec::new();
    for name in (1..devices).map(|n| format!("engine-{n}")) {
        let token = client.issue_token(&name, Labels::new()).await?;
        let config = Config::full_control().device_id(&name).runtime_dir(folder.path().join(&name));
        let engine = Engine::start(config)?;
        tokio::spawn(engine.dial(Dial::new(&url, token)?));
        engines.push(engine);
    }
    let envd = eip.with_file_name("envd");
    let _real = dial(&envd, &url, &client.issue_token("real", Labels::new()).await?)?;
    all_connected(&client).await?;

    let ticks = hub.ticks()?;
    sleep(IDLE).await;
    println!("idle: {:.2}% of a core", (hub.ticks()? - ticks) / IDLE.as_secs_f64());
    println!("memory for each of {devices}: {:.1} KiB", (hub.kib()? - empty) / f64::from(devices));

    let relayed = client.connect("real").await?.open_session().await?;
    let (_other, direct) = dialled_directly(&envd).await?;
    let ticks = hub.ticks()?;
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..calls {
        for (session, times) in [&direct, &relayed].into_iter().zip(&mut times) {
            let began = Instant::now();
            session.stat("/").await?;
            times.push(began.elapsed().as_secs_f64() * 1e3);
        }
    }
    let [without, with] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    });
    println!(
        "file.stat: {without:.3} ms directly, {with:.3} ms by the hub, {:.3} ms added",
        with - without
    );
    let each = (hub.ticks()? - ticks) * 10.0 / f64::from(calls);
    println!("the hub's processor time for each call: {each:.3} ms");

    hub.process.kill().await?;
    let began = Instant::now();
    let _hub = Hub::start(&eip, folder.path(), &hub.address).await?;
    all_connected(&client).await?;
    println!("all back after SIGKILL and a start: {:.1?}", began.elapsed());
    relayed.stat("/").await?;
    Ok(())
}

fn dial(envd: &Path, url: &str, token: &Token) -> Result<Child> {
    let mut envd = Command::new(envd);
    envd.args(["dial", url, "--device-id", "real"]).env("EIP_TOKEN", token.expose());
    Ok(envd.stderr(Stdio::null()).kill_on_drop(true).spawn()?)
}

/// The floor: a daemon that dials this process.
async fn dialled_directly(envd: &Path) -> Result<(Child, Session)> {
    let mut secret = [0; 16];
    getrandom::fill(&mut secret)?;
    let token: Token = u128::from_ne_bytes(secret).to_string().parse()?;
    let (host, listener) =
        (Host::new(token.clone()), tokio::net::TcpListener::bind("127.0.0.1:0").await?);
    let daemon = dial(envd, &format!("ws://{}", listener.local_addr()?), &token)?;
    let app = axum::Router::new().fallback(host.route());
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    tokio::spawn(async { axum::serve(listener, app).await });
    Ok((daemon, host.wait_for_any().await.open_session().await?))
}

async fn all_connected(client: &Client) -> Result {
    while client
        .list_when_running()
        .await?
        .devices
        .iter()
        .any(|it| it.presence != Presence::Connected)
    {
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}
