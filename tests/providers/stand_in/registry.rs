//! An image registry with one image, for a real engine to pull.

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::rig::{listen, serve};

/// `label` makes the image differ from every other. Gives the registry's address.
pub(crate) async fn serve_image(
    name: &str,
    architecture: &str,
    layer: Vec<u8>,
    label: &str,
) -> String {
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
        )),
    );
    address
}
