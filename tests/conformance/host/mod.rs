//! A host that sends whatever a case tells it to, and judges what comes.

mod fixtures;
mod folder;
mod transfers;

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::{Duration, Instant};

use eip_spec::frame::{Frame, Message};
use eip_spec::{Class, Method, Scope};
use serde_json::{Value, json};

pub(crate) use self::fixtures::*;
pub(crate) use self::transfers::*;
use crate::daemon::Daemon;
use crate::verdict::{Check, Stop, fits, shortened, skip_unless};
use crate::wire::{Pipes, Silence, Wire};

pub(crate) struct Host {
    pub(crate) wire: Wire,
    pub(crate) daemon: Option<Daemon>,
    pub(crate) patience: Duration,
    /// The Device's descriptor.
    pub(crate) device: Value,
    /// The Session that calls go to, and the descriptor of the latest.
    pub(crate) session: String,
    pub(crate) descriptor: Value,
    /// The case's own folder on the Device.
    pub(crate) folder: String,
    /// What a failure shows.
    pub(crate) last_sent: String,
    pub(crate) frames: VecDeque<Frame>,
    pub(crate) largest_message: usize,
    replies: Vec<Value>,
    opened: Vec<String>,
    extensions: Option<Value>,
    count: u64,
}

/// A request whose reply has not been taken.
pub(crate) struct Sent {
    id: Value,
    text: String,
}

impl Host {
    pub(crate) fn new(wire: Wire, daemon: Option<Daemon>, patience: Duration) -> Self {
        Self {
            wire,
            daemon,
            patience,
            device: Value::Null,
            session: String::new(),
            descriptor: Value::Null,
            folder: String::new(),
            last_sent: "nothing".into(),
            frames: VecDeque::new(),
            largest_message: 0,
            replies: Vec::new(),
            opened: Vec::new(),
            extensions: None,
            count: 0,
        }
    }

    pub(crate) fn initialize(&mut self) -> Check {
        self.device = self.ok("initialize", hello())?["descriptor"].clone();
        self.that(self.device.is_object(), "a descriptor", &self.device)
    }

    pub(crate) fn opening(&self) -> Value {
        let mut opening = json!({ "expected_device_id": self.device["device_id"], "expected_generation": self.device["generation"], "protocol_version": "0.3" });
        if !self.folder.is_empty() {
            opening["working_directory"] = json!(self.folder);
        }
        opening
    }

    /// Makes a new Session the current one, and gives the id of the one before.
    pub(crate) fn open_session(&mut self) -> Check<String> {
        self.descriptor = self.ok("session.open", self.opening())?["descriptor"].clone();
        let before = std::mem::replace(&mut self.session, text(&self.descriptor["session_id"]));
        self.gives("environment.readiness", json!({}), json!({ "ready": true })).map(|_| before)
    }

    /// Drops the connection, and takes the daemon's next one.
    pub(crate) fn reconnect(&mut self) -> Check {
        match &mut self.wire {
            Wire::WebSocket(socket) => {
                _ = socket.socket.get_ref().shutdown(std::net::Shutdown::Both);
                self.wire = socket.door.clone().admit(self.daemon.as_mut(), self.patience)?;
                self.initialize()
            }
            _ => skip_unless(false, "only a WebSocket is made again"),
        }
    }

    pub(crate) fn restart(&mut self) -> Check {
        let daemon = self.daemon.as_mut().ok_or_else(|| Stop::Skip("it needs --daemon".into()))?;
        daemon.restart()?;
        match &self.wire {
            Wire::Stdio(_) => self.wire = Wire::Stdio(Pipes::of(&mut daemon.child)),
            Wire::Http(http) => http.origin.await_listener(daemon, self.patience)?,
            Wire::WebSocket(_) => return self.reconnect(),
        }
        self.initialize()
    }

    pub(crate) fn expect_exit(&mut self, code: i32) -> Check {
        let status = self.daemon.as_mut().and_then(|daemon| daemon.wait(self.patience));
        self.that(
            status.is_some_and(|status| status.code() == Some(code)),
            format_args!("exit status {code}"),
            status.map_or("it goes on".into(), |status| status.to_string()),
        )
    }

    /// The methods of EIP 0.3 and the extensions.
    pub(crate) fn offered(&mut self) -> Check<Vec<String>> {
        if self.extensions.is_none() {
            let describing = self.send_anyway("x.describe", json!({}));
            self.extensions = Some(self.reply(&describing)?["result"]["methods"].clone());
        }
        let listed =
            self.extensions.iter().chain([&self.device["available_methods"]]).flat_map(items);
        Ok(listed.map(text).chain(["initialize".into()]).collect())
    }

    pub(crate) fn offers(&mut self, method: &str) -> Check<bool> {
        Ok(match method.starts_with("x.") {
            true => self.offered()?.iter().any(|it| it == method),
            false => {
                method == "initialize"
                    || items(&self.device["available_methods"]).contains(&json!(method))
            }
        })
    }

    pub(crate) fn needs(&mut self, method: &str) -> Check {
        self.offers(method)?.then_some(()).ok_or_else(|| Stop::Lacks(method.into()))
    }

    /// The request for a call. A selector and a `context` are added where they belong.
    pub(crate) fn request(&mut self, method: &str, mut params: Value) -> Value {
        self.count += 1;
        let command = &params["request"]["command"];
        let words = [&params["script"], &command["script"], &command["executable_spec"]["name"]];
        words
            .into_iter()
            .chain(items(&command["arguments"]))
            .filter_map(Value::as_str)
            .for_each(crate::exchange::asked_to_run);
        let known = Method::from_name(method);
        if known.is_some_and(|method| method.class() != Class::Exempt)
            && params["context"]["operation_id"].is_null()
        {
            params = named(&format!("op-{}", self.count), params);
        }
        let mut request =
            json!({ "jsonrpc": "2.0", "id": self.count, "method": method, "params": params });
        if known.is_some_and(|method| method.scope() == Scope::Session) {
            request["eip_session"] = json!(self.session);
        }
        request
    }

    /// Sends any text. Its reply is the one with `id`.
    pub(crate) fn send_text(&mut self, id: Value, text: impl Display) -> Sent {
        let text = text.to_string();
        self.last_sent = shortened(&text);
        self.wire.send(&Message::Control(text));
        Sent { id, text: self.last_sent.clone() }
    }

    pub(crate) fn send_anyway(&mut self, method: &str, params: Value) -> Sent {
        let request = self.request(method, params);
        self.send_text(request["id"].clone(), request)
    }

    /// Skips the case if the method is not advertised.
    pub(crate) fn send(&mut self, method: &str, params: Value) -> Check<Sent> {
        self.needs(method).map(|()| self.send_anyway(method, params))
    }

    /// Takes one message from the wire.
    fn pump(&mut self, deadline: Instant) -> Result<(), Silence> {
        match self
            .wire
            .receive(deadline.checked_duration_since(Instant::now()).ok_or(Silence::TimedOut)?)?
        {
            Message::Control(text) => {
                self.largest_message = self.largest_message.max(text.len());
                let reply = serde_json::from_str::<Value>(&text)
                    .ok()
                    .filter(|reply| reply.get("result").or(reply.get("error")).is_some());
                let reply = reply.ok_or(Silence::Garbled(text))?;
                let descriptor = &reply["result"]["descriptor"];
                self.opened.extend(
                    descriptor["session_id"]
                        .as_str()
                        .map(String::from)
                        .filter(|id| !self.opened.contains(id)),
                );
                self.replies.push(reply);
            }
            Message::Data(frame) => {
                self.largest_message = self.largest_message.max(frame.encoded_len());
                self.frames.push_back(frame);
            }
        }
        Ok(())
    }

    pub(crate) fn wait_for<T>(
        &mut self,
        expected: &str,
        mut take: impl FnMut(&mut Self) -> Option<T>,
    ) -> Check<T> {
        let deadline = Instant::now() + self.patience;
        loop {
            if let Some(taken) = take(self) {
                return Ok(taken);
            }
            let came = match self.pump(deadline) {
                Ok(()) => continue,
                Err(Silence::TimedOut) => match self.replies.last() {
                    Some(stray) => format!("nothing but {stray}"),
                    None => format!("nothing within {:?}", self.patience),
                },
                Err(Silence::Closed) => self
                    .daemon
                    .as_mut()
                    .and_then(Daemon::obituary)
                    .unwrap_or_else(|| "the end of the connection".into()),
                Err(Silence::Garbled(what)) => what,
            };
            return Err(self.fault(expected, came));
        }
    }

    pub(crate) fn reply(&mut self, sent: &Sent) -> Check<Value> {
        self.last_sent.clone_from(&sent.text);
        self.wait_for("a reply", |host| {
            Some(
                host.replies.remove(
                    host.replies.iter().position(|reply| reply.get("id") == Some(&sent.id))?,
                ),
            )
        })
    }

    /// The first reply that nobody has taken.
    pub(crate) fn any_reply(&mut self) -> Check<Value> {
        self.wait_for("a reply", |host| (!host.replies.is_empty()).then(|| host.replies.remove(0)))
    }

    pub(crate) fn expect_end_of_connection(&mut self) -> Check {
        let deadline = Instant::now() + self.patience;
        match std::iter::repeat_with(|| self.pump(deadline)).find_map(Result::err) {
            Some(Silence::Closed) => Ok(()),
            _ => Err(self.fault("the end of the connection", "it stayed open")),
        }
    }

    /// The whole reply.
    pub(crate) fn call(&mut self, method: &str, params: Value) -> Check<Value> {
        let sent = self.send(method, params)?;
        self.reply(&sent)
    }

    /// The result.
    pub(crate) fn ok(&mut self, method: &str, params: Value) -> Check<Value> {
        let mut reply = self.call(method, params)?;
        self.that(reply["result"].is_object(), "a result", &reply).map(|()| reply["result"].take())
    }

    /// The result, which must fit `pattern`.
    pub(crate) fn gives(&mut self, method: &str, params: Value, pattern: Value) -> Check<Value> {
        let result = self.ok(method, params)?;
        self.fit(&result, pattern).map(|()| result)
    }

    /// The `data` of the error, which must have the type `kind`.
    pub(crate) fn fails(&mut self, method: &str, params: Value, kind: &str) -> Check<Value> {
        self.refuses(method, params, json!({ "error_type": kind }))
    }

    /// The `data` of the error, which must fit `pattern`.
    pub(crate) fn refuses(&mut self, method: &str, params: Value, pattern: Value) -> Check<Value> {
        let reply = self.call(method, params)?;
        self.fit(&reply, json!({ "error": { "data": pattern } }))
            .map(|()| reply["error"]["data"].clone())
    }

    pub(crate) fn answers(&mut self, sent: &Sent, pattern: Value) -> Check<Value> {
        let reply = self.reply(sent)?;
        self.fit(&reply, pattern).map(|()| reply)
    }

    /// Calls until the reply is as wanted.
    pub(crate) fn until(
        &mut self,
        method: &str,
        params: Value,
        expected: &str,
        is_wanted: impl Fn(&Value) -> bool,
    ) -> Check<Value> {
        let deadline = Instant::now() + self.patience;
        loop {
            let reply = self.call(method, params.clone())?;
            if is_wanted(&reply) || Instant::now() > deadline {
                return self.that(is_wanted(&reply), expected, &reply).map(|()| reply);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub(crate) fn fit(&self, value: &Value, pattern: Value) -> Check {
        self.that(fits(value, &pattern), &pattern, value)
    }

    pub(crate) fn same(
        &self,
        came: impl serde::Serialize,
        expected: impl serde::Serialize,
    ) -> Check {
        let (came, expected) = (json!(came), json!(expected));
        self.that(came == expected, expected, came)
    }

    pub(crate) fn that(&self, holds: bool, expected: impl Display, came: impl Display) -> Check {
        if holds { Ok(()) } else { Err(self.fault(expected, came)) }
    }

    pub(crate) fn fault(&self, expected: impl Display, came: impl Display) -> Stop {
        Stop::fail(&self.last_sent, expected, came)
    }
}

/// A daemon that was running before must be left as it was.
impl Drop for Host {
    fn drop(&mut self) {
        if self.daemon.is_some() {
            return;
        }
        for session in std::mem::take(&mut self.opened) {
            self.session = session;
            if self
                .call("session.attach", json!({}))
                .and_then(|_| self.call("session.close", json!({})))
                .is_err()
            {
                return;
            }
        }
    }
}
