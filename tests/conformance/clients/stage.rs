//! A daemon in memory, with as much as the tasks need, and with one fault. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use eip_spec::envelope::{self, Request};
use eip_spec::frame::{Address, Frame, Kind, Message, Reset};
use eip_spec::types::*;
use eip_spec::{Call, Error, ErrorType, Method, Scope, Timestamp};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::host::{digest, noise, with};

/// It fits one window of chunks.
pub(super) const DOWNLOAD_BYTES: usize = 100_000;
const CHUNK_BYTES: usize = 16_000;
const WINDOW: usize = 8;
const METHODS: &str = "initialize device.describe session.open session.attach session.keepalive session.close \
    environment.readiness environment.describe operation.cancel receipt.get file.stat file.write_text \
    file.open_reader file.close_reader file.open_writer file.abort_writer file.commit_writer";

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Fault {
    #[default]
    None,
    /// Replies to `file.stat` are held, and then sent last first.
    Reorder,
    /// The first append is applied, and its connection ends with no reply.
    Cut,
    CutAndRestart,
    CutAndExpire,
    WrongDigest,
    ChangedByte,
    EarlyEnd,
    /// An upload gets no credit until the client has paused.
    NoCredit,
}

/// The connection is to end now.
pub(super) struct Cut;

#[derive(Default)]
pub(super) struct Stage {
    fault: Fault,
    generation: u64,
    sessions: HashMap<String, Session>,
    opened: u32,
    /// What is sent when the client pauses.
    held: Vec<Message>,
    uncredited: usize,
    uploaded: Vec<u8>,
    pub(super) committed: Vec<u8>,
    /// How many appends have been applied.
    pub(super) applied: u32,
    /// Whether a reply has said so.
    pub(super) has_told_of_it: bool,
    pub(super) has_sent_the_download: bool,
    /// Each rule that the client has broken, and how.
    pub(super) breaches: Vec<(&'static str, String)>,
    pub(super) record: Vec<(&'static str, String)>,
}

#[derive(Default)]
struct Session {
    is_ready: bool,
    ids: HashSet<String>,
    /// The results of mutations, by operation id.
    ledger: HashMap<String, Value>,
}

impl Stage {
    pub(super) fn new(fault: Fault) -> Self {
        Self { fault, generation: 1, ..Self::default() }
    }

    pub(super) fn note(&mut self, mark: &'static str, what: impl Display) {
        if self.record.len() < 10_000 {
            self.record.push((mark, what.to_string()));
        }
    }

    /// Gives what to send for a message of the client's.
    pub(super) fn receive(&mut self, message: Message) -> Result<Vec<Message>, Cut> {
        let text = match message {
            Message::Control(text) => text,
            Message::Data(frame) => return Ok(self.frame(frame)),
        };
        self.note("→", &text);
        let Ok(request) = Request::parse(&text) else {
            self.breaches.push(("CLI-1", format!("a malformed request: {text}")));
            return Err(Cut);
        };
        let applied = self.applied;
        let outcome = self.answer(&request);
        if (applied, self.applied) == (0, 1) && self.is_cut() {
            self.note("cut", "the reply is lost");
            return Err(Cut);
        }
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorType::InvalidParams) {
            self.breaches.push(("CLI-1", format!("params that do not fit: {text}")));
        }
        self.has_told_of_it |=
            outcome.as_ref().is_ok_and(|it| it["receipt"]["method"] == "file.write_text");
        let outcome = outcome.map(|result| envelope::params(None, &result));
        let reply =
            envelope::reply(Some(&request.id), request.session.as_deref(), outcome.as_deref());
        if self.fault == Fault::Reorder && request.method == "file.stat" {
            self.held.insert(0, Message::Control(reply));
            return Ok(Vec::new());
        }
        self.note("←", &reply);
        Ok(vec![Message::Control(reply)])
    }

    /// Gives what to send when the client has sent nothing for a while.
    pub(super) fn pause(&mut self) -> Vec<Message> {
        if self.fault == Fault::NoCredit && !self.held.is_empty() {
            self.fault = Fault::None;
        }
        self.uncredited = 0;
        let held = std::mem::take(&mut self.held);
        for message in &held {
            if let Message::Control(reply) = message {
                self.note("←", reply);
            }
        }
        held
    }

    fn is_cut(&mut self) -> bool {
        self.generation += u64::from(self.fault == Fault::CutAndRestart);
        if matches!(self.fault, Fault::CutAndRestart | Fault::CutAndExpire) {
            self.sessions.clear();
        }
        matches!(self.fault, Fault::Cut | Fault::CutAndRestart | Fault::CutAndExpire)
    }

    fn answer(&mut self, request: &Request) -> Result<Value, Error> {
        let method = Method::from_name(&request.method).filter(|it| !it.is_extension());
        let method =
            method.ok_or_else(|| Error::new(ErrorType::MethodNotFound, "no such method"))?;
        let id = request.session.as_deref().unwrap_or_default();
        let params: Value = serde_json::from_str(request.params.get()).unwrap_or_default();
        let operation = params["context"]["operation_id"].as_str();
        if method.scope() == Scope::Session {
            let session = self.sessions.get_mut(id);
            let session =
                session.ok_or_else(|| Error::new(ErrorType::NotInitialized, "no such Session"))?;
            session.is_ready |= method == Method::EnvironmentReadiness;
            if let Some(operation) = operation {
                if !session.is_ready {
                    self.breaches.push(("CLI-1", format!("`{}` before readiness", request.method)));
                }
                match session.ledger.get(operation) {
                    Some(result) if result["receipt"]["method"] == *request.method => {
                        return Ok(result.clone());
                    }
                    Some(_) => {
                        return Err(Error::new(ErrorType::Conflict, "the id is another call's"));
                    }
                    None if session.ids.insert(operation.into()) => {}
                    None => self.breaches.push(("CLI-1", format!("the id {operation:?} twice"))),
                }
            }
        }
        let result = self.perform(method, request, id)?;
        if let Some((session, operation)) = self.sessions.get_mut(id).zip(operation)
            && result["receipt"]["operation_id"] == operation
        {
            session.ledger.insert(operation.into(), result.clone());
        }
        Ok(result)
    }

    fn perform(&mut self, method: Method, request: &Request, id: &str) -> Result<Value, Error> {
        let info = |path: &FilePath, size: usize| json!({ "path": path, "kind": "file", "size_bytes": size, "executable": false });
        let expiry = "2999-01-01T00:00:00Z";
        Ok(match method {
            Method::Initialize => {
                request.params::<Initialize>()?;
                let server = json!({ "name": "a13n-envd", "version": "0.5.1" });
                json!({ "protocol_version": "0.3", "server": server, "descriptor": self.device() })
            }
            Method::DeviceDescribe => json!({ "descriptor": self.device() }),
            Method::SessionOpen => {
                if request.params::<SessionOpen>()?.1.expected_generation != self.generation {
                    return Err(Error::new(ErrorType::ProtocolIncompatible, "it has restarted"));
                }
                self.opened += 1;
                let id = format!("s-{}", self.opened);
                self.sessions.insert(id.clone(), Session::default());
                json!({ "descriptor": self.session(&id) })
            }
            Method::SessionAttach | Method::EnvironmentDescribe => {
                json!({ "descriptor": self.session(id) })
            }
            Method::SessionKeepalive => json!({ "alive": true }),
            Method::SessionClose => json!({ "closed": self.sessions.remove(id).is_some() }),
            Method::EnvironmentReadiness => {
                with(self.ids(), json!({ "ready": true, "session_id": id }))
            }
            Method::OperationCancel => json!({ "status": "not_found" }),
            Method::ReceiptGet => {
                let asked = request.params::<ReceiptGet>()?.1.operation_id;
                let result = self.sessions.get(id).and_then(|it| it.ledger.get(&asked));
                let result = result
                    .ok_or_else(|| Error::new(ErrorType::NotFoundOrDenied, "no such record"))?;
                json!({ "receipt": result["receipt"] })
            }
            Method::FileStat => {
                let path = request.params::<FileStat>()?.1.path;
                let size = path.path.as_str().strip_prefix("/size/").and_then(|it| it.parse().ok());
                json!({ "info": info(&path, size.unwrap_or(DOWNLOAD_BYTES)) })
            }
            Method::FileWriteText => {
                let (receipt, write) = self.mutation::<FileWriteText>(request, id)?;
                self.applied += 1;
                json!({ "info": info(&write.path, write.text.len()), "bytes_written": write.text.len(), "receipt": receipt })
            }
            Method::FileOpenReader => {
                let path = request.params::<FileOpenReader>()?.1.path;
                json!({ "reader": "reader", "info": info(&path, DOWNLOAD_BYTES), "expires_at": expiry })
            }
            Method::FileCloseReader => {
                let claimed = noise(DOWNLOAD_BYTES + usize::from(self.fault == Fault::WrongDigest));
                json!({ "completion": { "produced_bytes": DOWNLOAD_BYTES, "digest": digest(&claimed) } })
            }
            Method::FileOpenWriter => {
                request.params::<FileOpenWriter>()?;
                self.uploaded.clear();
                json!({ "writer": "writer", "max_transfer_bytes": 1 << 24, "expires_at": expiry })
            }
            Method::FileAbortWriter => json!({ "status": "aborted" }),
            Method::FileCommitWriter => {
                let (receipt, commit) = self.mutation::<FileCommitWriter>(request, id)?;
                if json!(commit.transfer_digest) != digest(&self.uploaded) {
                    return Err(Error::new(
                        ErrorType::IntegrityMismatch,
                        "other bytes have arrived",
                    ));
                }
                self.committed = std::mem::take(&mut self.uploaded);
                let len = self.committed.len();
                let info =
                    json!({ "path": { "path": "/upload" }, "kind": "file", "size_bytes": len });
                json!({ "info": info, "transferred_bytes": len, "transfer_digest": commit.transfer_digest, "receipt": receipt })
            }
            _ => return Err(Error::new(ErrorType::Unsupported, "it is not advertised")),
        })
    }

    /// Gives its receipt and its params.
    fn mutation<P: Call>(&self, request: &Request, session: &str) -> Result<(Value, P), Error> {
        let (context, params) = request.params::<P>()?;
        let receipt = json!({
            "operation_id": context.map(|it| it.operation_id),
            "method": request.method,
            "session_id": session,
            "request_digest": eip_spec::request_digest(&params),
            "stage": "completed",
            "outcome": "succeeded",
            "observed_at": Timestamp::from(std::time::SystemTime::now()),
        });
        Ok((with(self.ids(), receipt), params))
    }

    /// The bytes of the download, as the fault has them.
    pub(super) fn download(&mut self) -> Vec<u8> {
        self.has_sent_the_download = true;
        let mut bytes = noise(DOWNLOAD_BYTES - usize::from(self.fault == Fault::EarlyEnd));
        bytes[DOWNLOAD_BYTES / 2] ^= u8::from(self.fault == Fault::ChangedByte);
        bytes
    }

    pub(super) fn upload(&mut self, bytes: &[u8]) {
        self.uploaded.extend(bytes.iter().take((1 << 24) - self.uploaded.len()));
    }

    fn frame(&mut self, Frame { address, offset, kind }: Frame) -> Vec<Message> {
        let to = |address: &Address, offset, kind| Message::Data(address.frame(offset, kind));
        let one = |offset, kind| vec![to(&address, offset, kind)];
        let shown = if let Kind::Chunk(bytes) = &kind {
            format!("Chunk of {}", bytes.len())
        } else {
            format!("{kind:?}")
        };
        self.note("→", format_args!("frame {} at {offset}: {shown}", address.handle()));
        match kind {
            Kind::Attach if address.handle() == "reader" => {
                let bytes = self.download();
                let chunks = (0..).step_by(CHUNK_BYTES).zip(bytes.chunks(CHUNK_BYTES));
                let chunks =
                    chunks.map(|(at, chunk)| to(&address, at, Kind::Chunk(chunk.to_vec().into())));
                one(0, Kind::Attached).into_iter().chain(chunks).collect()
            }
            Kind::Attach => one(0, Kind::Attached),
            Kind::Credit if offset == self.download().len() as u64 => one(offset, Kind::End),
            Kind::Chunk(bytes) => {
                self.upload(&bytes);
                let credit = one(self.uploaded.len() as u64, Kind::Credit);
                if self.fault != Fault::NoCredit {
                    return credit;
                }
                self.held.extend(credit);
                self.uncredited += 1;
                if self.uncredited > WINDOW {
                    self.breaches
                        .push(("CLI-6", format!("chunk {} with no credit", self.uncredited)));
                }
                Vec::new()
            }
            Kind::End => [self.pause(), one(offset, Kind::EndAck)].concat(),
            Kind::Reset(_) => one(offset, Kind::Reset(Reset::Cancelled)),
            _ => Vec::new(),
        }
    }

    fn ids(&self) -> Value {
        json!({ "device_id": "stage", "generation": self.generation })
    }

    /// What the descriptors of a Device and of a Session share.
    fn descriptor(&self, scopes: &[Scope]) -> Value {
        let is_listed =
            |name: &&str| Method::from_name(name).is_some_and(|it| scopes.contains(&it.scope()));
        let mut boundary = json!({ "backend": "native", "egress": "inherit", "privilege_gain_blocked": false, "sandbox": { "mode": "disabled" } });
        boundary["policy_digest"] = format!("{:x}", Sha256::digest(boundary.to_string())).into();
        let limits = json!({
            "max_request_bytes": 1 << 20,
            "max_response_bytes": 1 << 20,
            "max_concurrent_operations": 32,
            "max_processes": 1,
            "max_operation_duration_ms": 600_000,
            "max_output_preview_bytes": 1024,
            "max_output_bytes_per_stream": 1024,
            "max_transfer_frame_bytes": 16_384,
            "max_concurrent_file_transfers": 4,
            "max_file_transfer_bytes": 1 << 24,
            "max_file_bytes": 1 << 24,
        });
        let shared = json!({
            "limits": limits,
            "lifecycle": { "idle_timeout_ms": 600_000, "disconnect_grace_ms": 30_000 },
            "boundary": boundary,
            "available_methods": METHODS.split(' ').filter(is_listed).collect::<Vec<_>>(),
        });
        with(self.ids(), shared)
    }

    fn device(&self) -> Value {
        let own = json!({ "path_style": "posix", "default_working_directory": "/", "directory_discovery": false });
        with(self.descriptor(&[Scope::Device, Scope::Session]), own)
    }

    fn session(&self, id: &str) -> Value {
        let features = [
            "process_count_limit",
            "memory_bytes_limit",
            "cpu_time_limit",
            "signal_interrupt",
            "signal_terminate",
        ];
        let features: Value = features.into_iter().map(|name| (name, false)).collect();
        with(
            self.descriptor(&[Scope::Session]),
            json!({ "session_id": id, "working_directory": "/", "execution_features": features }),
        )
    }
}
