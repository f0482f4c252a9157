//! A model of two `cat` commands, and the calls that feed, read, end and release them.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::host::{Host, data, noise, of, read};
use crate::verdict::Check;

pub(super) const METHODS: [&str; 8] = [
    "process.start",
    "process.write_stdin",
    "process.close_stdin",
    "process.kill",
    "process.wait",
    "process.release",
    "output.read",
    "output.release",
];

#[derive(Clone, Debug)]
pub(super) struct Order {
    cat: usize,
    verb: Verb,
}

#[derive(Clone, Debug)]
enum Verb {
    Start,
    Feed(usize),
    CloseStdin,
    Kill,
    Read,
    Release,
}

#[derive(Default)]
pub(super) struct Commands([Option<Cat>; 2]);

struct Cat {
    record: Value,
    fed: Vec<u8>,
    /// A pattern for its status, once it has ended.
    ending: Option<Value>,
    is_released: bool,
}

impl Order {
    pub(super) fn random(rng: &mut Rng) -> Self {
        let verb = match rng.u8(..10) {
            0..3 => Verb::Start,
            3..6 => Verb::Feed([1, 100, 70_000][rng.usize(..3)]),
            6 => Verb::CloseStdin,
            7 => Verb::Kill,
            8 => Verb::Read,
            _ => Verb::Release,
        };
        Self { cat: rng.usize(..2), verb }
    }
}

impl Commands {
    pub(super) fn apply(&mut self, host: &mut Host, order: &Order) -> Check {
        match (&mut self.0[order.cat], &order.verb) {
            (slot @ (None | Some(Cat { ending: Some(_), .. })), Verb::Start) => {
                // A daemon that is short of room may collect records, which the model does not follow.
                if let Some(old) = slot {
                    old.apply(host, &Verb::Release)?;
                    for stream in ["stdout", "stderr"] {
                        host.ok(
                            "output.release",
                            json!({ "reference": old.record["output"][stream]["reference"] }),
                        )?;
                    }
                }
                let record = host.start("exec cat")?;
                *slot = Some(Cat { record, fed: Vec::new(), ending: None, is_released: false });
                Ok(())
            }
            (Some(cat), verb) => cat.apply(host, verb),
            (None, _) => Ok(()),
        }
    }
}

impl Cat {
    fn apply(&mut self, host: &mut Host, verb: &Verb) -> Check {
        let (method, more) = match *verb {
            Verb::Start => return Ok(()),
            Verb::Read => return self.compare(host),
            Verb::Feed(len) => ("process.write_stdin", json!({ "data": data(noise(len)) })),
            Verb::CloseStdin => ("process.close_stdin", json!({})),
            Verb::Kill => ("process.kill", json!({})),
            Verb::Release => ("process.release", json!({})),
        };
        let params = of(&self.record, more);
        let refusal = match (verb, &self.ending) {
            _ if self.is_released => Some("not_found_or_denied"),
            (Verb::Feed(_), Some(_)) | (Verb::Release, None) => Some("conflict"),
            _ => None,
        };
        if let Some(kind) = refusal {
            return host.fails(method, params, kind).map(drop);
        }
        let result = host.ok(method, params)?;
        let ending = match *verb {
            Verb::Feed(len) => {
                host.fit(&result, json!({ "accepted_bytes": len, "stdin_open": true }))?;
                self.fed.extend(noise(len));
                // Or a kill could come before the echo.
                return self.compare(host);
            }
            Verb::CloseStdin => json!({ "phase": "exited", "exit_code": 0 }),
            Verb::Kill => json!({ "phase": "signaled", "signal": "kill" }),
            _ => {
                self.is_released = true;
                return Ok(());
            }
        };
        let ended = host.finish(&self.record)?;
        host.fit(&ended["status"], self.ending.get_or_insert(ending).clone())
    }

    fn compare(&self, host: &mut Host) -> Check {
        let look = read(&self.record["output"]["stdout"], json!({}));
        let has_all = |reply: &Value| reply["result"]["output"]["retained_bytes"] == self.fed.len();
        let reply = host.until("output.read", look, "all that was fed", has_all)?;
        let stream = &reply["result"]["output"];
        host.fit(stream, json!({ "producer_complete": self.ending.is_some() }))?;
        let came = host.read_all(stream)?;
        host.same_bytes(&came, &self.fed)
    }
}
