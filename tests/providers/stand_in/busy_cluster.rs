//! A Kubernetes API for one Pod, with the faults that a busy cluster has and a quiet one cannot be given.
//! Its words are those of the API server and the kubelet. It refuses every exec.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::e2b::reply;
use crate::rig::{listen, serve};

#[derive(Default)]
pub(crate) struct World {
    /// Each refuses the next request of its kind: `create`, `get` or `watch`.
    pub(crate) refusals: Vec<(&'static str, u16, &'static str)>,
    /// The states that our container goes through, one for each watch.
    pub(crate) states: VecDeque<Value>,
    /// The `Authorization` of each request.
    pub(crate) logins: Vec<String>,
    pod: Option<Value>,
}

/// Gives its URL.
pub(crate) async fn start(world: Arc<Mutex<World>>) -> String {
    let (listener, address) = listen().await;
    serve(listener, axum::Router::new().fallback(handle).with_state(world));
    format!("http://{address}")
}

fn refuse(code: u16, message: &str) -> Response {
    let reason = if code == 404 { "NotFound" } else { "" };
    reply(
        code,
        &json!({ "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message }),
    )
}

async fn handle(State(world): State<Arc<Mutex<World>>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, 1 << 20).await.unwrap();
    let world = &mut *world.lock();
    world
        .logins
        .extend(head.headers.get("authorization").map(|it| it.to_str().unwrap().to_owned()));
    let kind = match head.method.as_str() {
        _ if head.uri.path().ends_with("/exec") => return refuse(403, "no exec"),
        "POST" => "create",
        _ if head.uri.query().is_some_and(|query| query.contains("watch=true")) => "watch",
        _ => "get",
    };
    if let Some(at) = world.refusals.iter().position(|refusal| refusal.0 == kind) {
        let (_, code, message) = world.refusals.remove(at);
        return refuse(code, message);
    }
    match (kind, &mut world.pod) {
        ("create", absent @ None) => {
            let pod = absent.insert(serde_json::from_slice(&body).unwrap());
            pod["metadata"]["uid"] = "1".into();
            reply(201, pod)
        }
        ("watch", Some(pod)) => {
            if let Some(state) = world.states.pop_front() {
                let container = json!({ "name": "main", "image": "", "imageID": "", "ready": false, "restartCount": 0 });
                pod["status"] = json!({ "containerStatuses": [container] });
                let container = pod["status"]["containerStatuses"][0].as_object_mut().unwrap();
                container.extend(state.as_object().unwrap().clone());
            }
            format!("{}\n", json!({ "type": "MODIFIED", "object": pod })).into_response()
        }
        (_, Some(pod)) => reply(200, pod),
        (_, None) => refuse(404, "no such Pod"),
    }
}
