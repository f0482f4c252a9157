//! An OpenEnv service on each provider whose guest can see this machine's Python.
//!
//! `EIP_TEST_OPENENV` names the `bin` of a virtual environment that has the package `openenv`.

use std::path::PathBuf;

use eip_providers::openenv::Service;
use eip_providers::{Access, Store};
use serde_json::json;

use crate::Suite;
use crate::rig::*;

/// What `openenv init` makes takes seconds to import, and is left to the Python package's tests.
const APP: &str = r#"
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute

async def episode(socket):
    await socket.accept()
    async for message in socket.iter_text():
        await socket.send_text(message)

app = Starlette(routes=[Route("/health", lambda _: Response()), WebSocketRoute("/ws", episode)])
"#;

fn programs() -> Option<PathBuf> {
    std::env::var_os("EIP_TEST_OPENENV").map(Into::into)
}

pub(crate) fn add(suite: &mut Suite) {
    for kind in Kind::OTHERS.into_iter().chain([Kind::E2b, Kind::Ssh, Kind::Module, Kind::Space]) {
        suite.add("an_openenv_episode_is_played", kind, programs().is_some(), play);
    }
}

async fn play(rig: &mut Rig) {
    let programs = programs().expect("EIP_TEST_OPENENV is set");
    std::fs::create_dir(rig.path("parrot_env")).unwrap();
    std::fs::write(rig.path("parrot_env/openenv.yaml"), "app: parrot:app").unwrap();
    std::fs::write(rig.path("parrot_env/parrot.py"), APP).unwrap();
    let store = Store::new(rig.path("config"), rig.path("state"));
    let folder = rig.path("parrot_env").display().to_string();
    store.download(&folder, None).await.unwrap().install().unwrap();
    let mut app = store.openenv("parrot", &Access::default()).await.unwrap();

    if rig.kind == Kind::Direct {
        app.port = listen().await.0.local_addr().unwrap().port();
        rig.configuration["allowed_ports"] = json!([app.port]);
    }
    rig.options.variables.insert("PATH".into(), format!("{}:/usr/bin:/bin", programs.display()));
    let entered = rig.enter().await;
    let service = Service::start(entered.session(), &app, None).await.unwrap();
    let mut episode = service.episode().await.unwrap();
    let step = r#"{"type": "step", "data": {"message": "hi"}}"#;
    assert_eq!(episode.send(step).await.unwrap().as_deref(), Some(step));
    service.stop().await;
    entered.close().await.unwrap();
}
