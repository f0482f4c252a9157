//! What an operator may ask of the hub itself.

use eip_serving::Caller;
use eip_serving::audit::Entry;
use eip_spec::{Sha256Digest, Token};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pairing::Pairing;
use super::records::{DeviceRecord, OperatorRecord, Shelf};
use super::roll::digest;
use super::{Labels, Shared};
use crate::{Error, Result, tasks};

const MAX_LABELS: usize = 64;

#[derive(Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Order {
    List,
    /// With no labels, a Device keeps those that it has.
    Token {
        name: String,
        labels: Labels,
    },
    Label {
        name: String,
        labels: Labels,
    },
    Revoke {
        name: String,
    },
    Approve {
        code: String,
        name: Option<String>,
        labels: Labels,
    },
    OperatorToken {
        name: String,
    },
    RevokeOperator {
        name: String,
    },
}

impl Shared {
    pub(super) async fn obey(&self, order: Order, caller: &Caller) -> Result<Value> {
        if let Order::List = order {
            return Ok(json!(self.roll.lock().listing()));
        }
        let _turn = self.turn.lock().await;
        // Like a kill, a revocation passes.
        if !matches!(order, Order::Revoke { .. } | Order::RevokeOperator { .. }) {
            self.audit.iter().try_for_each(|audit| audit.permit_change())?;
        }
        let done = |method: &str, whose, name: &str| {
            tracing::info!(method, name, "the records have changed");
            self.record(Entry::of(caller).with("method", method).with(whose, name), "done");
        };
        match order {
            Order::List => unreachable!("it has been answered"),
            Order::Token { name, labels } => {
                let token = self.issue_token(&name, labels).await?;
                done("hub.token", "device", &name);
                Ok(token.expose().into())
            }
            Order::Label { name, labels } => {
                let member = self.roll.lock().find(&name)?;
                let record = DeviceRecord { labels, ..member.state.lock().record.clone() };
                self.save_device(&member.name, record).await?;
                done("hub.label", "device", &member.name);
                Ok(Value::Null)
            }
            Order::Revoke { name } => {
                let member = self.roll.lock().find(&name)?;
                self.remove(Shelf::Devices, &member.name).await?;
                self.roll.lock().remove_device(&member);
                self.sighted.notify_one();
                done("hub.revoke", "device", &member.name);
                Ok(Value::Null)
            }
            Order::Approve { code, name, labels } => {
                let name = self.approve(&code, name, labels).await?;
                done("hub.approve", "device", &name);
                Ok(name.into())
            }
            // Or an operator could outlast the revocation of their token.
            Order::OperatorToken { .. } | Order::RevokeOperator { .. } if caller.peer.is_some() => {
                Err(invalid("operators' tokens are made and revoked only on the hub's machine"))
            }
            Order::OperatorToken { name } => {
                check_name(&name)?;
                let (token, token_sha256) = new_token();
                let record = OperatorRecord { token_sha256 };
                self.save(Shelf::Operators, &name, record.clone()).await?;
                self.roll.lock().put_operator(name.clone(), &record);
                done("hub.token", "operator", &name);
                Ok(token.expose().into())
            }
            Order::RevokeOperator { name } => {
                if !self.roll.lock().has_operator(&name) {
                    return Err(invalid(format!("the hub has no operator {name:.128}")));
                }
                self.remove(Shelf::Operators, &name).await?;
                self.roll.lock().remove_operator(&name);
                done("hub.revoke", "operator", &name);
                Ok(Value::Null)
            }
        }
    }

    async fn issue_token(&self, name: &str, mut labels: Labels) -> Result<Token> {
        check_name(name)?;
        let known = self.roll.lock().named(name).map(|it| it.state.lock().record.clone());
        let device_id = match known {
            Some(known) => {
                labels = if labels.is_empty() { known.labels } else { labels };
                known.device_id
            }
            None => self.check_unused(name).map(|()| name.into())?,
        };
        let (token, token_sha256) = new_token();
        self.save_device(name, DeviceRecord { device_id, token_sha256, labels }).await?;
        Ok(token)
    }

    /// Gives the Device's name.
    async fn approve(&self, code: &str, name: Option<String>, labels: Labels) -> Result<String> {
        let Pairing { applicant, token, .. } = self.pairings.lock().find(code).ok_or_else(|| {
            invalid("no daemon waits with that code; `envd connect` shows it, and waits ten minutes")
        })?;
        // `default` is what a daemon says when it was given no name.
        let asked = Some(applicant.name).filter(|it| it != "default" && check_name(it).is_ok());
        let name = name.or(asked).unwrap_or_else(|| applicant.device_id.clone());
        check_name(&name)?;
        self.check_unused(&applicant.device_id)?;
        if self.roll.lock().find(&name).is_ok() {
            return Err(invalid(format!("the name {name} is taken; give another with --name")));
        }
        let record = DeviceRecord { device_id: applicant.device_id, token_sha256: token, labels };
        self.save_device(&name, record).await?;
        self.pairings.lock().remove(&token);
        Ok(name)
    }

    fn check_unused(&self, device_id: &str) -> Result<()> {
        match self.roll.lock().with_id(device_id) {
            None => Ok(()),
            Some(member) => Err(invalid(format!(
                "the Device {0} has the id {device_id} already; to replace it, run `eip hub revoke {0}` first",
                member.name
            ))),
        }
    }

    async fn save_device(&self, name: &str, record: DeviceRecord) -> Result<()> {
        check_labels(&record.labels)?;
        self.save(Shelf::Devices, name, record.clone()).await?;
        self.roll.lock().put_device(name.into(), record);
        Ok(())
    }

    async fn save(
        &self,
        shelf: Shelf,
        name: &str,
        record: impl Serialize + Send + 'static,
    ) -> Result<()> {
        let (records, name) = (self.records.clone(), name.to_owned());
        tasks::blocking(move || records.save(shelf, &name, &record)).await
    }

    async fn remove(&self, shelf: Shelf, name: &str) -> Result<()> {
        let (records, name) = (self.records.clone(), name.to_owned());
        tasks::blocking(move || records.remove(shelf, &name)).await
    }
}

fn new_token() -> (Token, Sha256Digest) {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("the system supplies random bytes");
    let token = Sha256Digest(bytes).to_string().parse().expect("digits are a token");
    let digest = digest(&token);
    (token, digest)
}

/// A name is also a file's, and a part of a URL.
pub(super) fn check_name(name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=128).contains(&name.len())
        && name.bytes().all(is_plain)
        && !name.starts_with(['.', '-'])
    {
        return Ok(());
    }
    Err(invalid(
        "a name has 1 to 128 letters, digits, `.`, `_` and `-`, and starts with no `.` or `-`",
    ))
}

fn check_labels(labels: &Labels) -> Result<()> {
    let fits = |text: &str| text.len() <= 256 && !text.contains(char::is_control);
    let is_valid = |(key, value): (&String, &String)| !key.is_empty() && fits(key) && fits(value);
    if labels.len() <= MAX_LABELS && labels.iter().all(is_valid) {
        return Ok(());
    }
    Err(invalid(
        "a Device has at most 64 labels, whose keys and values are one line of at most 256 bytes",
    ))
}

fn invalid(why: impl Into<String>) -> Error {
    Error::Invalid(why.into())
}
