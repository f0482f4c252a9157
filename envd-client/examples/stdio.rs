//! Starts a daemon as a child, and streams a command's output:
//! `cargo build && cargo run -p envd-client --example stdio -- target/debug/envd`

use envd_client::{Device, Endpoint};
use tokio::io::{AsyncBufReadExt, BufReader};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut daemon = std::process::Command::new(std::env::args().nth(1).unwrap_or("envd".into()));
    daemon.arg("stdio");
    let device = Device::connect(Endpoint::stdio(daemon)).await?;
    let session = device.open_session().await?;

    let child = session.shell("for n in 3 2 1; do echo $n; sleep 0.2; done").spawn().await?;
    let mut lines = BufReader::new(child.stdout()).lines();
    while let Some(line) = lines.next_line().await? {
        println!("{line}");
    }
    println!("{}", child.wait().await?);
    device.close().await;
    Ok(())
}
