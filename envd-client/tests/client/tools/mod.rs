//! The tools that a model calls.

mod commands;
mod editing;
mod history;
mod runtimes;
mod searching;
mod toolbox;

use std::time::Duration;

use eip_envd::Config;
use envd_client::tools::{Tool, Toolbox};
use serde_json::Value;

use crate::rig::*;

struct Agent {
    toolbox: Toolbox,
    rig: Rig,
}

impl Agent {
    async fn new(script: &str) -> Self {
        Self::with(Config::full_control(), script).await
    }

    async fn with(config: Config, script: &str) -> Self {
        let rig = Rig::with(Carrier::Pipe, config, Duration::from_millis(200)).await;
        rig.session.set_env("TMPDIR", rig.local("").to_str().unwrap());
        assert!(rig.session.shell(script).status().await.unwrap().success());
        Self { toolbox: Toolbox::open(rig.session.clone(), ".", Tool::ALL).await.unwrap(), rig }
    }

    /// The reply, with `@` for the working directory, and `!` before an error.
    async fn call(&self, tool: &str, arguments: Value) -> String {
        let reply = self.toolbox.call(tool, arguments).await;
        let here = self.rig.session.descriptor().working_directory.as_str();
        format!("{}{}", if reply.is_error { "!" } else { "" }, reply.text.replace(here, "@"))
    }

    /// An expected text that ends in `…` is a beginning.
    async fn expect(&self, tool: &str, cases: impl IntoIterator<Item = (Value, &str)>) {
        for (arguments, expected) in cases {
            let reply = self.call(tool, arguments.clone()).await;
            let holds = expected
                .strip_suffix('…')
                .map_or(reply == expected, |start| reply.starts_with(start));
            assert!(holds, "{tool} {arguments}:\n{reply:.600}\nexpected:\n{expected}");
        }
    }
}
