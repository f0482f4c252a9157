//! An image registry with one image, for a real engine to pull.

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use base64::prelude::*;
use futures_util::{StreamExt, stream};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::rig::{listen, serve};

/// The password of the user `reader`.
pub(crate) const PASSWORD: &str = "hunter2";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Quirk {
    None,
    NeedsLogin,
    /// The layer stops halfway.
    Stalls,
}

async fn behave(State(quirk): State<Quirk>, request: Request, next: Next) -> Response {
    let login = format!("Basic {}", BASE64_STANDARD.encode(format!("reader:{PASSWORD}")));
    if quirk == Quirk::NeedsLogin
        && request.headers().get(header::AUTHORIZATION).is_none_or(|given| *given != *login)
    {
        let challenge = [
            (header::WWW_AUTHENTICATE, "Basic realm=test"),
            (header::CONTENT_TYPE, "application/json"),
        ];
        let errors =
            json!({ "errors": [{ "code": "UNAUTHORIZED", "message": "authentication required" }] });
        return (StatusCode::UNAUTHORIZED, challenge, errors.to_string()).into_response();
    }
    let (head, body) = next.run(request).await.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    if quirk != Quirk::Stalls || bytes.len() < 100_000 {
        return (head, bytes).into_response();
    }
    let half = stream::iter([std::io::Result::Ok(bytes.slice(..bytes.len() / 2))]);
    (
        head,
        [(header::CONTENT_LENGTH, bytes.len())],
        Body::from_stream(half.chain(stream::pending())),
    )
        .into_response()
}

/// `label` makes the image differ from every other. Gives the registry's address.
pub(crate) async fn serve_image(
    name: &str,
    architecture: &str,
    quirk: Quirk,
    label: &str,
) -> String {
    // A layer that the engine has already would not be fetched.
    let layer = crate::docker::engine::layer(label);
    const MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
    let digest = |bytes: &[u8]| format!("sha256:{:x}", Sha256::digest(bytes));

    let rootfs = json!({ "type": "layers", "diff_ids": [digest(&layer)] });
    let config = json!({ "architecture": architecture, "os": "linux", "config": { "Labels": { "test": label } }, "rootfs": rootfs });
    let config = config.to_string().into_bytes();
    let blob = |kind, bytes: &[u8]| json!({ "mediaType": format!("application/vnd.docker.{kind}"), "size": bytes.len(), "digest": digest(bytes) });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": blob("container.image.v1+json", &config),
        "layers": [blob("image.rootfs.diff.tar.gzip", &layer)],
    });
    let manifest = manifest.to_string().into_bytes();
    let mut app = Router::new().route("/v2/", get("{}"));
    for (path, bytes) in [
        ("manifests/latest".into(), manifest.clone()),
        (format!("manifests/{}", digest(&manifest)), manifest),
        (format!("blobs/{}", digest(&config)), config),
        (format!("blobs/{}", digest(&layer)), layer),
    ] {
        let headers = [
            (header::CONTENT_TYPE, MANIFEST.into()),
            ("docker-content-digest".parse().unwrap(), digest(&bytes)),
        ];
        app = app.route(&format!("/v2/{name}/{path}"), get((headers, bytes)));
    }
    let unknown =
        json!({ "errors": [{ "code": "MANIFEST_UNKNOWN", "message": "manifest unknown" }] })
            .to_string();
    let (listener, address) = listen().await;
    serve(
        listener,
        app.fallback((
            StatusCode::NOT_FOUND,
            [(header::CONTENT_TYPE, "application/json")],
            unknown,
        ))
        .layer(from_fn_with_state(quirk, behave)),
    );
    address
}
