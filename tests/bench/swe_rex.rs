//! Commands over HTTP, beside SWE-ReX's server. Both get the same lean client, on one kept connection.

use std::io::{BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::fixture::Fixture;
use crate::jobs::argv;
use crate::subject::{Subject, TOKEN, connect, free_address, read_message};
use crate::{Job, repeated};

pub(crate) const JOBS: &[Job] = &[
    Job::new("a command over HTTP", |_, daemon| {
        let (mut subject, command) = (Subject::over_http(daemon), argv("/bin/true", &[]));
        repeated(200, || {
            assert_eq!(subject.call("shell.exec", command.clone())["status"]["exit_code"], 0)
        })
    })
    .floor(|fixture| {
        let (mut server, command) = (Server::start(fixture), json!({ "command": ["/bin/true"] }));
        repeated(200, || assert_eq!(server.post("execute", &command)["exit_code"], 0))
    })
    .at_most(0.45, "SWE-ReX")
    .ours(),
    Job::new("a command in a lasting shell, over HTTP", |_, daemon| {
        let mut subject = Subject::over_http(daemon);
        let script = json!({ "name": "default", "script": "true" });
        repeated(20, || assert_eq!(subject.call("x.shell.run", script.clone())["exit_code"], 0))
    })
    .floor(|fixture| {
        let mut server = Server::start(fixture);
        server.post("create_session", &json!({ "session_type": "bash" }));
        let action = json!({ "action_type": "bash", "command": "true" });
        repeated(20, || assert_eq!(server.post("run_in_session", &action)["exit_code"], 0))
    })
    .at_most(0.01, "SWE-ReX")
    .ours(),
];

struct Server {
    child: Child,
    connection: BufReader<TcpStream>,
}

impl Server {
    fn start(fixture: &Fixture) -> Self {
        let address = free_address();
        let mut child = Command::new(fixture.swe_rex.as_ref().unwrap())
            .args(["--host", "127.0.0.1", "--port", &address.port().to_string()])
            .args(["--auth-token", TOKEN])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self { connection: BufReader::new(connect(address, &mut child)), child }
    }

    fn post(&mut self, path: &str, params: &Value) -> Value {
        let (text, mut body) = (params.to_string(), Vec::new());
        let request = format!(
            "POST /{path} HTTP/1.1\r\nHost: localhost\r\nX-API-Key: {TOKEN}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{text}",
            text.len()
        );
        self.connection.get_mut().write_all(request.as_bytes()).unwrap();
        read_message(&mut self.connection, &mut body);
        serde_json::from_slice(&body).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Its shell ends with its terminal.
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
