//! Creates a container, leaves a command running in it, enters it again, and destroys it:
//! `cargo build && cargo run -p eip-providers --example lifecycle -- IMAGE`

use eip_providers::{Catalog, Options, Spec, StateCell};
use tokio::io::{AsyncBufReadExt, BufReader};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let image = std::env::args().nth(1).ok_or("give the name of an image")?;
    let spec = Spec::new("docker", serde_json::json!({ "image": image }))?;
    let (catalog, id) = (Catalog::builtin(), format!("example-{}", std::process::id()));

    let first = catalog.environment(&spec, Options::new(&id))?.enter().await?;
    println!("first entry: {:?}", first.arrival());
    first.session().shell("echo still here; sleep 600").spawn().await?;
    let saved = serde_json::to_string(&first.state())?;
    first.close().await?;

    // Another day, perhaps in another process.
    let mut options = Options::new(&id);
    options.state = StateCell::new(serde_json::from_str(&saved)?);
    let second = catalog.environment(&spec, options.clone())?.enter().await?;
    println!("second entry: {:?}", second.arrival());
    for session in second.session().device().parked_sessions().await? {
        for process in session.processes().await? {
            let output = session.child(process.handle).await?.stdout();
            let line = BufReader::new(output).lines().next_line().await?;
            println!("`{}` said {:?}", process.command_line, line.unwrap_or_default());
        }
    }
    second.close().await?;

    catalog.environment(&spec, options)?.destroy().await?;
    println!("destroyed");
    Ok(())
}
