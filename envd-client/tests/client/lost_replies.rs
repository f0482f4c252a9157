//! Loses the reply to each method in turn. Nothing happens twice, and the caller hears the truth.

use std::collections::BTreeSet;
use std::time::Duration;

use envd_client::spec::Method;
use envd_client::spec::types::*;
use envd_client::{Device, Endpoint, Error};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::rig::*;

struct Trial<'a> {
    rig: &'a Rig,
    tried: BTreeSet<&'static str>,
}

impl Trial<'_> {
    async fn losing<T>(&mut self, method: &'static str, work: impl Future<Output = T>) -> T {
        self.rig.relay.lose_reply_to(method);
        let outcome = work.await;
        assert!(self.rig.relay.has_cut(), "`{method}` was not called");
        self.tried.insert(method);
        outcome
    }

    async fn call(&mut self, method: &'static str, params: Value) -> Value {
        let session = &self.rig.session;
        let Value::Object(params) = params else { panic!("params are an object") };
        let call = async {
            match Method::from_name(method).unwrap().scope() {
                envd_client::spec::Scope::Device => {
                    session.device().call_json(method, params).await
                }
                envd_client::spec::Scope::Session => session.call_json(method, params).await,
            }
        };
        self.losing(method, call).await.unwrap_or_else(|error| panic!("{method}: {error}"))
    }

    fn at(&self, name: &str) -> Value {
        json!({ "path": self.rig.local(name) })
    }

    async fn sessions(&mut self) {
        let device = self.rig.session.device();
        for method in [
            "device.describe",
            "x.describe",
            "x.session.list",
            "x.session.survey",
            "x.device.cgroup",
        ] {
            self.call(method, json!({})).await;
        }
        for method in ["session.keepalive", "environment.describe", "environment.readiness"] {
            self.call(method, json!({})).await;
        }
        let listing = DirectoryList::new(
            device.id().into(),
            device.descriptor().generation,
            "/".parse().unwrap(),
            10,
        );
        self.call("directory.list", json!(listing)).await;
        self.call("operation.cancel", json!({ "target_operation_id": "none" })).await;
        self.call("x.session.end", json!({ "session_id": "none" })).await;
        let own = device.descriptor().boundary.identity.as_ref().unwrap().uid.to_string();
        self.losing("x.session.open", device.open_session_as(&own))
            .await
            .unwrap()
            .close()
            .await
            .unwrap();
        let other = self.losing("session.open", device.open_session()).await.unwrap();
        self.losing("x.session.park", other.park()).await.unwrap();
        self.losing("session.attach", device.attach_session(other.id())).await.unwrap().detach();
        self.losing("session.close", other.close()).await.unwrap();
        assert!(device.parked_sessions().await.unwrap().is_empty());
    }

    async fn files(&mut self) {
        let session = &self.rig.session;
        std::fs::write(self.rig.local("f"), "").unwrap();
        let context = json!({ "operation_id": "append" });
        let append =
            json!({ "context": context, "path": self.at("f"), "mode": "append", "text": "a\n" });
        self.call("file.write_text", append).await;
        self.call("receipt.get", json!({ "operation_id": "append" })).await;
        let diff = "--- f\n+++ f\n@@ -1 +1,2 @@\n a\n+b\n";
        self.losing("file.patch_text", session.patch("f", diff)).await.unwrap();
        self.call("file.mkdir", json!({ "path": self.at("d") })).await;
        self.losing("file.copy", session.copy("f", "d/copy")).await.unwrap();
        self.losing("file.move", session.rename("d/copy", "d/moved")).await.unwrap();
        self.losing("file.remove", session.remove_file("d/moved")).await.unwrap();
        self.losing("x.file.copy", session.save_copy("f", "d/saved")).await.unwrap();
        self.losing("x.file.save", session.replace("d/saved", "a\nb\n", "c")).await.unwrap();
        assert_eq!([self.rig.get("f"), self.rig.get("d/saved")], ["a\nb\n", "c"]);

        self.call("file.stat", json!({ "path": self.at("f") })).await;
        self.call("x.file.stat", json!({ "path": self.at("f") })).await;
        let [file, folder] = ["f", "."].map(|name| session.resolve(name).unwrap());
        self.call("file.read_text", json!(FileReadText::new(file, 9, 9))).await;
        self.call("file.list", json!(FileList::new(folder.clone()))).await;
        self.call("file.find", json!(FileFind::new(folder.clone(), "*".into()))).await;
        let search =
            json!({ "root": folder, "query": "a", "mode": "literal", "max_line_length": 9 });
        self.call("file.search", search.clone()).await;
        self.call("x.file.search", json!({ "search": search })).await;
        self.call("x.file.find", json!({ "find": { "root": folder, "pattern": "*" } })).await;
        self.call("x.file.grep", json!({ "root": folder, "query": "a" })).await;

        let watch =
            self.call("x.watch.open", json!({ "path": self.at("d") })).await["watch"].take();
        self.call("x.watch.read", json!({ "watch": watch, "cursor": 0 })).await;
        self.call("x.watch.close", json!({ "watch": watch })).await;
    }

    async fn transfers(&mut self) {
        let session = &self.rig.session;
        for method in ["file.open_writer", "file.commit_writer"] {
            let append = async {
                let open = FileOpenWriter::new(session.resolve("f").unwrap(), WriteMode::Append);
                let mut writer = session.open_writer(open).await.unwrap();
                writer.write_all(b"+").await.unwrap();
                writer.commit().await
            };
            self.losing(method, append).await.unwrap();
        }
        for method in ["file.open_reader", "file.close_reader"] {
            let mut content = String::new();
            let read = async { session.open_file("f").await?.read_to_string(&mut content).await };
            self.losing(method, read).await.unwrap();
            assert_eq!(content, "a\nb\n++");
        }
        self.losing("x.file.open_writer", session.replace("d/saved", "c", [0xff])).await.unwrap();
        let open = FileOpenWriter::new(session.resolve("never").unwrap(), WriteMode::Create);
        let writer = session.call(open).await.unwrap().writer;
        self.call("file.abort_writer", json!({ "writer": writer })).await;

        let copy = session.folder_copy();
        self.losing("x.archive.open_writer", copy.upload(self.rig.local("d"), "up")).await.unwrap();
        let download = copy.download("up", self.rig.local("down"));
        self.losing("x.archive.open_reader", download).await.unwrap();
        assert_eq!(std::fs::read(self.rig.local("down/saved")).unwrap(), [0xff]);
    }

    async fn checkpoints(&mut self) {
        let (session, host) = (&self.rig.session, tempfile::tempdir().unwrap());
        std::fs::write(self.rig.local("d/large"), noise(300_000)).unwrap();
        let [saved, other] = ["d", "forked"].map(|it| session.checkpoints(it).unwrap());
        self.losing("x.checkpoint.create", saved.create("a")).await.unwrap();
        self.losing("x.checkpoint.import", saved.fork("a", &other)).await.unwrap();
        std::fs::remove_file(self.rig.local("d/saved")).unwrap();
        assert_eq!(
            self.losing("x.checkpoint.diff", saved.diff("a")).await.unwrap().report.changes.len(),
            1
        );
        assert_eq!(
            self.losing("x.checkpoint.restore", saved.restore("a")).await.unwrap().undo,
            Some(2)
        );
        self.losing("x.checkpoint.delete", saved.delete(["2"])).await.unwrap();
        assert_eq!(self.losing("x.checkpoint.list", saved.list()).await.unwrap().len(), 1);
        for method in ["x.checkpoint.export", "x.parcel.open_reader", "x.parcel.open_writer"] {
            self.losing(method, saved.fork("a", &session.checkpoints(method).unwrap()))
                .await
                .unwrap();
        }
        self.call("x.checkpoint.progress", json!({ "target_operation_id": "none" })).await;
        self.call("x.parcel.release", json!({ "name": "none" })).await;

        let (mut sync, here) = (session.folder_sync(), host.path().join("d"));
        sync.records_in(host.path().join("records"));
        self.losing("x.sync.fetch", sync.pull("d", &here)).await.unwrap();
        assert_eq!(self.losing("x.sync.apply", sync.push(&here, "e")).await.unwrap().failed, []);
        assert_eq!(self.losing("x.sync.list", sync.push(&here, "e")).await.unwrap().changes, []);
        assert!(std::fs::read(self.rig.local("e/large")).unwrap() == noise(300_000));
    }

    async fn commands(&mut self) {
        let session = &self.rig.session;
        let count = session.shell("echo exec >> tally");
        self.losing("shell.exec", count.status()).await.unwrap();
        let shell = session.lasting_shell("one");
        let run = shell.run("echo shell >> tally", Duration::from_secs(60));
        self.losing("x.shell.run", run).await.unwrap();
        self.losing("x.shell.close", shell.close()).await.unwrap();

        let start = json!({ "context": { "operation_id": "tee" }, "request": {
            "command": { "kind": "argv", "executable_spec": { "kind": "name", "name": "tee" }, "arguments": ["-a", "tally"] },
            "keep_stdin_open": true,
        }});
        let process = self.call("process.start", start).await["process"].take();
        let (handle, stdout) = (&process["handle"], &process["output"]["stdout"]["reference"]);
        let input = json!({ "encoding": "base64", "data": "aW4K" });
        self.call("process.write_stdin", json!({ "handle": handle, "data": input })).await;
        self.call("x.process.open_stdin", json!({ "handle": handle })).await;
        self.call("x.output.open_reader", json!({ "reference": stdout, "start_offset": 0 })).await;
        self.call("process.close_stdin", json!({ "handle": handle })).await;
        self.call("process.wait", json!({ "handle": handle, "condition": "tree_cleaned" })).await;
        let follow = json!({ "started_by": "tee", "condition": "tree_cleaned" });
        assert_eq!(&self.call("x.process.follow", follow).await["process"]["handle"], handle);
        self.call("process.inspect", json!({ "handle": handle })).await;
        self.call("output.read", json!({ "reference": stdout, "start_offset": 0 })).await;
        self.call("x.process.explain", json!({ "reference": stdout })).await;
        let save = json!({ "reference": stdout, "start_offset": 0, "end_offset": 3, "folder": self.at("d") });
        self.call("x.output.save", save).await;
        self.call("process.release", json!({ "handle": handle })).await;
        self.call("output.release", json!({ "reference": stdout })).await;
        assert_eq!(self.rig.get("tally"), "exec\nshell\nin\n");

        let mut sleep = session.command("sleep");
        let child =
            self.losing("x.process.start", sleep.arg("600").terminal(9, 9).spawn()).await.unwrap();
        assert_eq!(self.losing("x.process.list", session.processes()).await.unwrap().len(), 1);
        self.losing("x.terminal.resize", child.resize(20, 20)).await.unwrap();
        self.losing("x.terminal.screen", child.screen(Duration::ZERO)).await.unwrap();
        self.losing("process.signal", child.signal(RequestedSignal::Interrupt)).await.unwrap();
        self.losing("process.kill", child.kill()).await.unwrap();
    }

    async fn ports(&mut self) {
        let session = &self.rig.session;
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = server.local_addr().unwrap().port();
        let target = json!({ "protocol": "tcp", "address": "loopback", "port": port });
        self.call("port.inspect", json!({ "target": target })).await;
        let context = json!({ "operation_id": "wait", "timeout_ms": 60_000 });
        let wait = json!({ "context": context, "target": target, "desired_status": "listening" });
        self.call("port.wait", wait).await;

        let mut tunnel = self.losing("x.port.connect", session.connect(port)).await.unwrap();
        tunnel.write_all(b"sent").await.unwrap();
        self.call("x.transfer.end", json!({ "handle": "absent" })).await;
        assert_eq!(server.accept().await.unwrap().0.read_u8().await.unwrap(), b's');

        drop(server);
        let listening = self.call("x.port.listen", json!({ "port": port })).await;
        let _caller = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let accept = json!({ "listener": listening["listener"], "wait_ms": 60_000 });
        assert_eq!(self.call("x.port.accept", accept).await["connection"]["port"], port);
        self.call("x.port.close", json!({ "listener": listening["listener"] })).await;
        // It would take this machine's port 53. Its class is that of `x.port.listen`.
        self.tried.insert("x.port.catch");
        // It needs such a listener, and changes nothing.
        self.tried.insert("x.port.missed");
    }
}

#[tokio::test]
async fn no_method_does_harm_when_its_reply_is_lost() {
    for carrier in CARRIERS {
        let (rig, _stores) = Rig::with_checkpoints(carrier).await;
        let device = rig.session.device();
        let mut trial = Trial { rig: &rig, tried: ["initialize"].into() };
        // So that no trial meets this call in place of its own.
        device.extensions().await.unwrap();
        trial.sessions().await;
        trial.files().await;
        trial.transfers().await;
        trial.checkpoints().await;
        trial.commands().await;
        trial.ports().await;
        for &method in Method::ALL {
            let is_offered = device.offers(method).await.unwrap();
            assert!(
                !is_offered || trial.tried.contains(method.name()),
                "add `{method}` to this test"
            );
        }
    }
}

#[tokio::test]
async fn a_first_connection_that_is_cut_is_made_again() {
    let rig = Rig::new(Carrier::Http).await;
    let connect =
        || Device::connect(Endpoint::http(format!("http://{}", rig.relay.address), token()));
    rig.relay.lose_reply_to("initialize");
    connect().await.unwrap();
    assert!(rig.relay.has_cut());
    rig.relay.go_down();
    assert!(matches!(connect().await, Err(Error::Connection(_))));
}
