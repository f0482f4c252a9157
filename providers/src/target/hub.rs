//! `hub:NAME`: a Device of a hub.

use std::path::PathBuf;

use async_trait::async_trait;
use envd_client::hub::Client;

use super::daemon::http;
use crate::{Access, Connection, Place, Result, Store};

pub(super) struct OnHub(pub(super) String, pub(super) Access);

#[async_trait]
impl Place for OnHub {
    async fn connect(&self) -> Result<Connection> {
        let Self(name, access) = self;
        Ok(Connection::new(access.hub()?.connect(name).await?.open_session().await?))
    }
}

impl Access {
    /// The hub at [`Access::hub_url`], or else at the variable `EIP_HUB`, or else this user's own.
    pub fn hub(&self) -> Result<Client> {
        let client = match self.remote_hub() {
            // Daemons are given the same address as `ws://`.
            Some(url) => match url.strip_prefix("ws") {
                Some(rest) => Client::remote(http(&format!("http{rest}"), self)?)?,
                None => Client::remote(http(&url, self)?)?,
            },
            None => Client::local(Store::for_user()?.hub_folder()),
        };
        Ok(self.overrides.start_timeout.into_iter().fold(client, Client::patience))
    }

    /// The URL that [`Access::hub`] takes, if any.
    pub fn remote_hub(&self) -> Option<String> {
        self.hub_url.clone().or_else(|| std::env::var("EIP_HUB").ok()).filter(|url| !url.is_empty())
    }
}

impl Store {
    /// Where this user's hub keeps its records.
    pub fn hub_folder(&self) -> PathBuf {
        self.state_folder().join("hub")
    }
}
