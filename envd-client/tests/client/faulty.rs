//! A daemon that misbehaves costs the client an error, and no hang or panic.

use std::time::Duration;

use eip_envd::{Config, Engine};
use envd_client::spec::frame::Message;
use envd_client::spec::stdio;
use envd_client::{Device, Endpoint, Error, Session};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// A real engine, whose messages that hold `mark` are replaced with what `fault` makes of their bytes.
async fn session_with(
    engine: &Engine,
    mark: &'static str,
    fault: fn(Vec<u8>) -> Vec<u8>,
) -> Session {
    let (near, far) = tokio::io::duplex(1 << 16);
    let ((mut requests, mut replies), (mut from_engine, mut to_engine)) =
        (tokio::io::split(far), tokio::io::split(engine.connect()));
    tokio::spawn(async move { tokio::io::copy(&mut requests, &mut to_engine).await });
    tokio::spawn(async move {
        let (mut decoder, mut input) =
            (stdio::Decoder::new(1 << 20, 1 << 20), bytes::BytesMut::new());
        while let Ok(1..) = from_engine.read_buf(&mut input).await {
            while let Some::<Message>(message) = decoder.decode(&mut input).unwrap() {
                let mut bytes = Vec::new();
                let rest = stdio::encode(&message, &mut bytes);
                bytes.extend(rest);
                let is_marked = String::from_utf8_lossy(&bytes).contains(mark);
                _ = replies.write_all(&if is_marked { fault(bytes) } else { bytes }).await;
            }
        }
    });
    Device::connect(Endpoint::pipe(near)).await.unwrap().open_session().await.unwrap()
}

/// Both texts have one length, so the framing stays right.
fn swapped(mut bytes: Vec<u8>, old: &str, new: &str) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|found| found == old.as_bytes()).unwrap();
    bytes[at..][..new.len()].copy_from_slice(new.as_bytes());
    bytes
}

fn engine() -> (Engine, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("f"), "payload").unwrap();
    (Engine::start(Config::default().working_directory(folder.path())).unwrap(), folder)
}

#[tokio::test]
async fn what_breaks_the_protocol_is_an_error() {
    let (engine, _folder) = engine();
    let faults: [(_, fn(_) -> _); 5] = [
        ("size_bytes", |_| b"Content-Length: 999999999999\r\n\r\n".into()),
        ("size_bytes", |_| b"Content-Length: 1\r\n\r\n{".into()),
        ("size_bytes", |bytes| swapped(bytes, "\"kind\"", "\"kynd\"")),
        ("payload", |bytes| swapped(bytes, "EIPD", "EIPX")),
        ("payload", |bytes| bytes.repeat(2)),
    ];
    for (mark, fault) in faults {
        let read = session_with(&engine, mark, fault).await.read("f").await;
        assert!(matches!(read, Err(Error::Protocol(_))), "{read:?}");
    }
    let altered = session_with(&engine, "payload", |bytes| swapped(bytes, "payload", "PAYLOAD"))
        .await
        .read("f")
        .await;
    assert_eq!(altered.unwrap_err().error_type(), Some(envd_client::ErrorType::IntegrityMismatch));
}

#[tokio::test]
async fn a_reply_under_a_wrong_id_answers_no_call() {
    let (engine, _folder) = engine();
    let session = session_with(&engine, "size_bytes", |bytes| {
        let text = String::from_utf8(bytes).unwrap();
        let body = text.split_once("\r\n\r\n").unwrap().1.replacen("\"id\":", "\"id\":-", 1);
        format!("Content-Length: {}\r\n\r\n{body}", body.len()).into()
    });
    let stat = session.await.stat("f").await;
    assert!(matches!(stat, Err(Error::Protocol(_))), "{stat:?}");
}

#[tokio::test(start_paused = true)]
async fn a_daemon_that_falls_silent_is_given_up() {
    let (engine, _folder) = engine();
    // Half a message, after which nothing can be read.
    let session =
        session_with(&engine, "size_bytes", |_| b"Content-Length: 99999999\r\n\r\n".into()).await;
    let stat = tokio::time::timeout(Duration::from_secs(120), session.stat("f")).await.unwrap();
    assert!(stat.unwrap_err().to_string().contains("stopped answering"));

    let (silent, _held) = tokio::io::duplex(1 << 16);
    assert!(
        Device::connect(Endpoint::pipe(silent))
            .await
            .unwrap_err()
            .to_string()
            .contains("did not answer")
    );
}

#[tokio::test]
async fn a_later_daemons_fields_and_words_are_taken() {
    fn grow(value: &mut serde_json::Value) {
        if let Some(items) = value.as_array_mut() {
            items.iter_mut().for_each(grow);
        } else if let Some(fields) = value.as_object_mut() {
            for (key, value) in fields.iter_mut() {
                match &**key {
                    "backend" | "kind" | "stage" | "termination_reason" | "error_type" => {
                        *value = "a_later_word".into();
                    }
                    _ => grow(value),
                }
            }
            fields.insert("a_later_field".into(), serde_json::json!({ "with": [1] }));
        }
    }
    let engine = Engine::start(Config::full_control()).unwrap();
    let session = session_with(&engine, "jsonrpc", |bytes| {
        let text = String::from_utf8(bytes).unwrap();
        let mut reply = text.split_once("\r\n\r\n").unwrap().1.parse().unwrap();
        grow(&mut reply);
        format!("Content-Length: {}\r\n\r\n{reply}", reply.to_string().len()).into()
    });
    let session = session.await;
    let output = session.shell("echo still; exit 3").output().await.unwrap();
    assert_eq!((&*output.stdout, output.status.code()), (&b"still\n"[..], Some(3)));
    assert_eq!(session.stat("/").await.unwrap().kind, envd_client::spec::types::FileKind::Other);
    let refusal = session.stat("/absent").await.unwrap_err();
    assert_eq!(refusal.error_type(), Some(envd_client::ErrorType::Unrecognized));
    assert!(refusal.to_string().contains("No such file"), "{refusal}");
}
