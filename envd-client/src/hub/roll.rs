//! Whom a hub knows: its Devices, its operators, and their tokens.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use eip_spec::{Sha256Digest, Timestamp, Token};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Labels;
use super::records::{DeviceRecord, OperatorRecord, Sighting, Stored};
use crate::{Error, Relay, Result};

/// A daemon that is well dials again within half of this.
const EXPECTED_FOR: Duration = Duration::from_secs(60);
/// How many connections one token may hold, so that copies of a machine are bounded too.
const CONNECTIONS: usize = 64;

/// A hub's Devices.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listing {
    /// If it is not, this is from its records.
    pub is_running: bool,
    /// By name.
    pub devices: Vec<Listed>,
    /// The names of the operators' tokens.
    pub operators: Vec<String>,
}

/// One Device of a hub.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listed {
    /// What operators call it.
    pub name: String,
    /// What its daemon calls it. It differs from the name only after pairing.
    pub device_id: String,
    /// What operators have written on it.
    pub labels: Labels,
    /// Whether it can be reached.
    pub presence: Presence,
    /// Its daemon's, if that has ever connected.
    pub version: Option<String>,
    /// When it was last connected.
    pub last_seen: Option<Timestamp>,
    /// Where it dialled from.
    pub address: Option<String>,
    /// The addresses of other daemons that have its identity, and wait.
    pub copies: Vec<String>,
    /// Why the last daemon that showed its token was not taken.
    pub fault: Option<String>,
}

/// Whether a Device can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    /// It can.
    Connected,
    /// It has just left, or has just been admitted, or the hub has just started.
    Expected,
    /// It has not dialled for a minute.
    Absent,
}

impl Presence {
    /// In a word.
    pub fn name(self) -> &'static str {
        match self {
            Self::Connected => "connected",
            Self::Expected => "expected",
            Self::Absent => "absent",
        }
    }
}

impl Listed {
    /// Whether it has each of these labels, with the value if one is given.
    pub fn has_labels(&self, wanted: &[(String, Option<String>)]) -> bool {
        wanted.iter().all(|(key, value)| {
            self.labels.get(key).is_some_and(|own| value.as_ref().is_none_or(|it| it == own))
        })
    }
}

pub(super) struct Roll {
    devices: BTreeMap<String, Arc<Member>>,
    operators: BTreeMap<String, Operator>,
    by_token: HashMap<Sha256Digest, Bearer>,
    stopping: CancellationToken,
}

/// Whose a token is. Each has what ends the connections that were made with it.
#[derive(Clone)]
pub(super) enum Bearer {
    Device(Arc<Member>, CancellationToken),
    Operator(Arc<str>, CancellationToken),
}

struct Operator {
    token: Sha256Digest,
    _withdraws: DropGuard,
}

pub(super) struct Member {
    pub(super) name: String,
    pub(super) device_id: String,
    pub(super) revoked: CancellationToken,
    pub(super) connections: Arc<Semaphore>,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) record: DeviceRecord,
    /// Ends the connections of tokens that have been replaced.
    pub(super) earlier_tokens: Vec<DropGuard>,
    /// The next may come before the last has been seen to go.
    pub(super) arrivals: usize,
    pub(super) sighting: Option<Sighting>,
    pub(super) expected_since: Instant,
    pub(super) copies: Vec<String>,
    pub(super) copy_left_at: Option<Instant>,
    pub(super) fault: Option<String>,
    pub(super) relay: Option<Relay>,
}

pub(super) fn digest(token: &Token) -> Sha256Digest {
    Sha256Digest(Sha256::digest(token.expose()).into())
}

impl Roll {
    pub(super) fn new(mut stored: Stored, stopping: CancellationToken) -> Self {
        let (devices, operators, by_token) = Default::default();
        let mut roll = Self { devices, operators, by_token, stopping };
        for (name, record) in stored.devices {
            let sighting = stored.sightings.remove(&name);
            let member = roll.put_device(name, record);
            let mut state = member.state.lock();
            state.copy_left_at = sighting.as_ref().is_some_and(|it| it.had_copy).then(Instant::now);
            state.sighting = sighting;
        }
        for (name, record) in stored.operators {
            roll.put_operator(name, &record);
        }
        roll
    }

    pub(super) fn bearer(&self, token: &Sha256Digest) -> Option<Bearer> {
        self.by_token.get(token).cloned()
    }

    pub(super) fn named(&self, name: &str) -> Option<Arc<Member>> {
        self.devices.get(name).cloned()
    }

    pub(super) fn with_id(&self, device_id: &str) -> Option<Arc<Member>> {
        self.devices.values().find(|member| member.device_id == device_id).cloned()
    }

    /// By its name, or else by its id.
    pub(super) fn find(&self, name: &str) -> Result<Arc<Member>> {
        self.named(name).or_else(|| self.with_id(name)).ok_or_else(|| {
            let near = eip_spec::nearest(name, self.devices.keys().map(String::as_str));
            let next = near.map_or("see `eip hub list`".into(), |it| format!("did you mean {it}?"));
            Error::Invalid(format!("the hub has no Device {name:.128}, or has revoked it; {next}"))
        })
    }

    pub(super) fn has_operator(&self, name: &str) -> bool {
        self.operators.contains_key(name)
    }

    /// Adds a Device, or changes one. A token that is replaced admits nobody from now on.
    pub(super) fn put_device(&mut self, name: String, record: DeviceRecord) -> Arc<Member> {
        let member = self.devices.entry(name.clone()).or_insert_with(|| {
            Member::new(name, record.clone(), self.stopping.child_token()).into()
        });
        let mut state = member.state.lock();
        let token = record.token_sha256;
        let earlier = std::mem::replace(&mut state.record, record).token_sha256;
        if earlier != token
            && let Some(Bearer::Device(_, withdrawn)) = self.by_token.remove(&earlier)
        {
            state.earlier_tokens.push(withdrawn.drop_guard());
            state.expected_since = Instant::now();
        }
        let bearer = || Bearer::Device(member.clone(), member.revoked.child_token());
        self.by_token.entry(token).or_insert_with(bearer);
        member.clone()
    }

    pub(super) fn remove_device(&mut self, member: &Member) {
        self.devices.remove(&member.name);
        self.by_token.remove(&member.state.lock().record.token_sha256);
        member.revoked.cancel();
    }

    pub(super) fn put_operator(&mut self, name: String, record: &OperatorRecord) {
        self.remove_operator(&name);
        let (token, withdrawn) = (record.token_sha256, self.stopping.child_token());
        self.by_token.insert(token, Bearer::Operator(name.as_str().into(), withdrawn.clone()));
        self.operators.insert(name, Operator { token, _withdraws: withdrawn.drop_guard() });
    }

    pub(super) fn remove_operator(&mut self, name: &str) {
        if let Some(operator) = self.operators.remove(name) {
            self.by_token.remove(&operator.token);
        }
    }

    pub(super) fn listing(&self) -> Listing {
        Listing {
            is_running: true,
            devices: self.devices.values().map(|member| member.listed()).collect(),
            operators: self.operators.keys().cloned().collect(),
        }
    }

    pub(super) fn sightings(&self) -> BTreeMap<String, Sighting> {
        let seen = |member: &Arc<Member>| Some((member.name.clone(), member.state.lock().seen()?));
        self.devices.values().filter_map(seen).collect()
    }
}

impl Member {
    fn new(name: String, record: DeviceRecord, revoked: CancellationToken) -> Self {
        let device_id = record.device_id.clone();
        let state = State {
            record,
            earlier_tokens: Vec::new(),
            arrivals: 0,
            sighting: None,
            expected_since: Instant::now(),
            copies: Vec::new(),
            copy_left_at: None,
            fault: None,
            relay: None,
        };
        let connections = Semaphore::new(CONNECTIONS).into();
        Self { name, device_id, revoked, connections, state: state.into() }
    }

    pub(super) fn listed(&self) -> Listed {
        let state = self.state.lock();
        let seen = state.seen();
        Listed {
            name: self.name.clone(),
            device_id: self.device_id.clone(),
            labels: state.record.labels.clone(),
            presence: match state.arrivals {
                1.. => Presence::Connected,
                0 if state.expected_since.elapsed() < EXPECTED_FOR => Presence::Expected,
                0 => Presence::Absent,
            },
            version: seen.as_ref().map(|it| it.version.clone()),
            last_seen: seen.as_ref().map(|it| it.time),
            address: seen.map(|it| it.address),
            copies: state.copies.clone(),
            fault: state.fault.clone(),
        }
    }
}

impl State {
    /// Whether another daemon has its identity, or had a moment ago.
    pub(super) fn has_copy(&self) -> bool {
        !self.copies.is_empty() || self.copy_left_at.is_some_and(|it| it.elapsed() < EXPECTED_FOR)
    }

    /// The sighting, as of now.
    pub(super) fn seen(&self) -> Option<Sighting> {
        let last = self.sighting.clone()?;
        let time = if self.arrivals > 0 { SystemTime::now().into() } else { last.time };
        Some(Sighting { time, had_copy: self.has_copy(), ..last })
    }
}
