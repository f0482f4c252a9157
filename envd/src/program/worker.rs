//! A worker's `main`: confine this process, and run one Session's methods for the daemon on stdio.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::Method;
use eip_spec::frame::Message;
use eip_spec::stdio::Decoder;
use futures_util::FutureExt;
use serde_json::value::RawValue;
use tokio::io::AsyncRead;
use tokio_util::sync::CancellationToken;

use crate::base::answer::{Admission, Answer, Work, answer, panicked};
use crate::base::framing::{self, Reader};
use crate::base::outbox::{Outbox, outbox};
use crate::base::quota::Account;
use crate::config::Lent;
use crate::methods::{self, Common, Resources};
use crate::session::worker::channel::{Assignment, Beginning, Event, Order, Task, message};
use crate::sys::keeper::Parent;
use crate::sys::{self, Shared};
use crate::{Config, Engine, Error};

const TASK: &str = "cannot start a worker";

sys::before_main!(main);

/// Gives the exit code.
fn main() -> u8 {
    // The daemon reads our stderr, unless it has gone.
    work().inspect_err(|error| _ = writeln!(io::stderr(), "{error}")).is_err().into()
}

fn work() -> Result<(), Error> {
    let (assignment, pages) = receive().map_err(Error::during(TASK))?;
    let confinement = assignment.confinement;
    let inside = confinement.enter(&assignment.private, assignment.checkpoints.as_deref())?;
    let config = Config::from_json(assignment.keys)?.device_id(assignment.device_id);
    let mut settings = config.runtime_dir(sys::path_of(&inside.runtime)).resolve()?;
    settings.boundary = assignment.boundary;
    settings.fence = assignment.fence.into();
    settings.may_make_namespaces = false;
    settings.private_files.extend(confinement.hidden);
    settings.lent = Some(Lent {
        stores: inside.checkpoints.as_ref().map(sys::path_of),
        grants: confinement.grants,
    });
    if matches!(assignment.task, Task::Probe) {
        return own_socket()
            .and_then(|mut socket| socket.write_all(b"."))
            .map_err(Error::during(TASK));
    }
    let [device_counters, session_counters] =
        pages.map(|page| Shared::open(page).map_err(Error::during(TASK)));
    let common = Common::new(settings, Some(device_counters?))?;
    let common = Arc::new(common.continuing(assignment.generation, assignment.first_serial));
    let account = Account::for_session(&common.account, Some(session_counters?));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(Engine::MAX_THREADS)
        .thread_keep_alive(Duration::from_secs(2))
        .build()
        .map_err(Error::during(TASK))?;
    let served = runtime.block_on(async {
        if let Some(socket) = inside.keepers_parent {
            common.keepers.adopt(Parent::adopt(socket).map_err(Error::during(TASK))?);
        }
        let input = sys::stdin().map_err(Error::during(TASK))?;
        let output = sys::stdout().map_err(Error::during(TASK))?;
        // The daemon has held its peer to the limits.
        let mut orders = Reader::new(input, Decoder::new(usize::MAX, usize::MAX));
        let (daemon, outgoing) = outbox();
        let to_log = daemon.clone();
        eip_log::pass_warnings_to(move |line| to_log.send(message(&Event::Log(line.into()))));
        if common.settings.keys.audit_log.is_some() {
            let daemon = daemon.clone();
            common.endings.relay_to(move |ended| daemon.send(message(&Event::Ended(ended))));
        }
        let working = async {
            carry_out(assignment.task, &common, account, &mut orders, &daemon).await;
            // The daemon hangs up when it has heard the last.
            while let Ok(Some(_)) = orders.read().await {}
        };
        // The Session must be closed even if the daemon has gone.
        let writing = framing::write(outgoing, output).then(|_| std::future::pending());
        tokio::select! {
            () = working => {}
            () = writing => {}
        }
        common.clear().await
    });
    runtime.shutdown_background();
    served
}

async fn carry_out(
    task: Task,
    common: &Arc<Common>,
    account: Arc<Account>,
    orders: &mut Reader<impl AsyncRead + Unpin>,
    daemon: &Outbox,
) {
    let began = |beginning| daemon.send(message(&Event::Began(beginning)));
    match task {
        Task::Probe => {}
        Task::ListDirectories(params) => {
            began(methods::list_directories(common.clone(), params).await.map(Beginning::Listed));
        }
        Task::Serve { session_id, directory, is_resolved } => {
            let fence = common.settings.fence.clone();
            let directory = match is_resolved {
                true => Ok(directory),
                false => methods::working_directory(&fence, &directory),
            };
            began(directory.clone().map(Beginning::Serving));
            let Ok(directory) = directory else { return };
            let closing = CancellationToken::new();
            let resources =
                Resources::new(common.clone(), session_id, directory, fence, account, closing);
            serve(&resources, orders, daemon).await;
            daemon.send(message(&Event::Closed { is_clean: resources.close().await }));
        }
    }
}

/// Returns when the Session is to close.
async fn serve(
    resources: &Arc<Resources>,
    orders: &mut Reader<impl AsyncRead + Unpin>,
    daemon: &Outbox,
) {
    let obeying = async {
        while let Ok(Some(next)) = orders.read().await {
            match next {
                Message::Data(frame) => resources.receive_frame(frame, daemon),
                Message::Control(text) => match serde_json::from_str(&text) {
                    Ok(Order::Call { id, method, params }) => {
                        call(resources, id, method, params, daemon.clone());
                    }
                    Ok(Order::AbortTransfers) => resources.abort_transfers(),
                    Ok(Order::Egress(egress)) => *resources.egress.lock() = Some(egress),
                    Ok(Order::Survey { id }) => respond(daemon, id, &answer(resources.running())),
                    Ok(Order::Terminate) => resources.terminating.cancel(),
                    Ok(Order::Close) | Err(_) => return,
                },
            }
            // Orders that are buffered already must not keep their handlers from running.
            tokio::task::consume_budget().await;
        }
    };
    let telling = async {
        loop {
            resources.until_a_command_ends().await;
            daemon.send(message(&Event::CommandEnded));
        }
    };
    tokio::select! {
        () = obeying => {}
        () = telling => {}
    }
}

fn call(resources: &Arc<Resources>, id: u64, method: &str, params: &RawValue, daemon: Outbox) {
    let respond = move |answer| respond(&daemon, id, &answer);
    let method = Method::from_name(method).ok_or_else(panicked);
    match method.and_then(|method| methods::admit(resources, method, params)) {
        Err(refusal) => respond(Err(refusal)),
        Ok(Admission::Answered(answer)) => respond(answer),
        Ok(Admission::Accepted(Work { future, tracker })) => tracker.spawn(future.map(respond)),
    }
}

fn respond(daemon: &Outbox, id: u64, answer: &Answer) {
    let answer = answer.as_ref().map(|result| &***result).map_err(Clone::clone);
    daemon.send(message(&Event::Answer { id, answer }));
}

fn own_socket() -> io::Result<UnixStream> {
    io::stdin().as_fd().try_clone_to_owned().map(Into::into)
}

fn receive() -> io::Result<(Assignment, [std::os::fd::OwnedFd; 2])> {
    let (mut socket, mut len) = (own_socket()?, [0; size_of::<usize>()]);
    let pages =
        sys::keeper::receive_with(&socket, &mut len).and_then(|pages| pages.try_into().ok());
    let pages = pages.ok_or(io::ErrorKind::UnexpectedEof)?;
    let mut text = vec![0; usize::from_ne_bytes(len)];
    socket.read_exact(&mut text)?;
    Ok((serde_json::from_slice(&text)?, pages))
}
