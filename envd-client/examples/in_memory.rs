//! Runs the engine in this process: `cargo run -p envd-client --example in_memory`

use eip_envd::{Config, Engine};
use envd_client::{Device, Endpoint};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::start(Config::full_control())?;
    let device = Device::connect(Endpoint::pipe(engine.connect())).await?;
    let output = device.open_session().await?.command("uname").arg("-a").output().await?;
    print!("{}", String::from_utf8_lossy(&output.stdout));
    Ok(engine.shutdown().await?)
}
