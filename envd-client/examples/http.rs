//! Lists the working directory of a daemon that `envd serve` has started:
//! `cargo run -p envd-client --example http -- http://127.0.0.1:7447 ~/.local/state/envd/token`

use envd_client::spec::types::FileList;
use envd_client::{Credential, Device, Endpoint, Token};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let (url, token_file) = args.next().zip(args.next()).ok_or("usage: http URL TOKEN_FILE")?;
    // The file is read for each request, so the token can be rotated.
    let credential = Credential::from_fn(move || {
        let saved = std::fs::read(&token_file);
        async { Token::from_bytes(&saved?).map_err(std::io::Error::other) }
    });
    let session = Device::connect(Endpoint::http(url, credential)).await?.open_session().await?;

    let mut entries = session.list(FileList::new(session.resolve(".")?));
    while let Some(entry) = entries.next().await? {
        println!("{} ({})", entry.relative_path, entry.info.kind);
    }
    Ok(session.close().await?)
}
