//! Waits for a daemon to dial in, and asks it who it runs as:
//! `EIP_TOKEN=… cargo run -p envd-client --example websocket`, then the `envd dial` line that it prints.

use axum::serve::ListenerExt;
use envd_client::Host;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let host = Host::new(std::env::var("EIP_TOKEN").map_err(|_| "set EIP_TOKEN")?.parse()?);
    let app = axum::Router::new().route("/devices", host.route());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("envd dial ws://{}/devices", listener.local_addr()?);
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    tokio::spawn(async { axum::serve(listener, app).await });

    let device = host.wait_for_any().await;
    let session = device.open_session().await?;
    let output = session.command("id").output().await?;
    print!("{}: {}", device.id(), String::from_utf8_lossy(&output.stdout));
    Ok(session.close().await?)
}
