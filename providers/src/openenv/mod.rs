//! OpenEnv's environments. Each is a web service with episodes, which runs in any place and is
//! reached through a tunnel.
//!
//! ```no_run
//! use eip_providers::openenv::Service;
//! use eip_providers::{Access, Store, Target};
//! # async fn play() -> eip_providers::Result<()> {
//!
//! let app = Store::for_user()?.openenv("parrot", &Access::default()).await?;
//! let target = Target::new("local", Access::default())?;
//! let service = Service::start(&target.enter().await?.session(), &app, None).await?;
//! let observation = service.episode().await?.send(r#"{"type": "reset", "data": {}}"#).await?;
//! service.stop().await;
//! target.close().await;
//! # Ok(()) }
//! ```

mod episode;
mod folder;
mod packages;
mod service;

pub use self::episode::Episode;
pub use self::folder::App;
pub(crate) use self::folder::{Folder, copy, is_in};
pub(crate) use self::packages::{packages, python_path};
pub use self::service::Service;
