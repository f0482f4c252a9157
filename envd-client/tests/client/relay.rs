//! A TCP relay that breaks the connection at a chosen message, and counts round trips.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

#[derive(Default)]
struct State {
    /// The next bytes that hold this text are not passed on, and every connection is cut.
    cut_at: Option<&'static str>,
    /// Bytes that hold this text are passed on, and what comes back is cut instead.
    cut_after: Option<String>,
    /// Replaces the first text with the second, which is as long.
    rewrite: Option<[&'static str; 2]>,
    is_down: bool,
    /// Connections are taken, and nothing is passed on.
    is_silent: bool,
    upstream: Option<SocketAddr>,
    cut: CancellationToken,
    trips: Option<Trips>,
}

/// A round trip is all that is sent until an answer has passed, and the answers.
struct Trips {
    left: usize,
    is_answered: bool,
    /// How many pieces have been sent.
    sent: usize,
}

#[derive(Clone)]
pub(crate) struct Relay {
    pub(crate) address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Relay {
    pub(crate) async fn to(upstream: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        relay.lead_to(upstream);
        let accepting = relay.clone();
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let upstream = accepting.upstream();
                if let Some(upstream) = upstream
                    && let Ok(far) = TcpStream::connect(upstream).await
                {
                    tokio::spawn(accepting.clone().join(near, far));
                }
            }
        });
        relay
    }

    fn upstream(&self) -> Option<SocketAddr> {
        let state = self.state.lock();
        state.upstream.filter(|_| !state.is_down)
    }

    pub(crate) fn lead_to(&self, upstream: SocketAddr) {
        self.state.lock().upstream = Some(upstream);
    }

    pub(crate) fn lose_reply_to(&self, method: &str) {
        self.state.lock().cut_after = Some(format!(r#""method":"{method}""#));
    }

    pub(crate) fn cut_at(&self, text: &'static str) {
        self.state.lock().cut_at = Some(text);
    }

    /// Whether what it was told to cut at has come.
    pub(crate) fn has_cut(&self) -> bool {
        let state = self.state.lock();
        state.cut_at.is_none() && state.cut_after.is_none()
    }

    pub(crate) fn cut(&self) {
        std::mem::take(&mut self.state.lock().cut).cancel();
    }

    /// Takes no new connection. Those that are open stay.
    pub(crate) fn go_down(&self) {
        self.state.lock().is_down = true;
    }

    pub(crate) fn come_up(&self) {
        self.state.lock().is_down = false;
    }

    pub(crate) fn fall_silent(&self) {
        self.state.lock().is_silent = true;
    }

    pub(crate) fn rewrite(&self, from: &'static str, to: &'static str) {
        self.state.lock().rewrite = Some([from, to]);
    }

    /// Gives what `work` does if that needs no more than `most` round trips. A further request is held
    /// until then, so the work would never end.
    pub(crate) async fn within<T>(&self, most: usize, work: impl Future<Output = T>) -> Option<T> {
        self.state.lock().trips = Some(Trips { left: most, is_answered: true, sent: 0 });
        let done = tokio::time::timeout(Duration::from_secs(30), work).await;
        self.state.lock().trips = None;
        done.ok()
    }

    async fn count_request(&self) {
        loop {
            match &mut self.state.lock().trips {
                Some(Trips { left: 0, is_answered: true, .. }) => {}
                Some(trips) => {
                    trips.left -= usize::from(std::mem::take(&mut trips.is_answered));
                    return trips.sent += 1;
                }
                None => return,
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Waits until the client has sent all that it can without an answer. That client runs on this
    /// thread, so it is turns that are counted, and a slow machine changes nothing.
    async fn count_answer(&self) {
        let sent =
            || self.state.lock().trips.as_ref().filter(|it| !it.is_answered).map(|it| it.sent);
        while let Some(before) = sent() {
            for _ in 0..30 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            if sent() == Some(before) {
                self.state.lock().trips.iter_mut().for_each(|trips| trips.is_answered = true);
            }
        }
    }

    async fn join(self, mut near: TcpStream, mut far: TcpStream) {
        _ = near.set_nodelay(true).and(far.set_nodelay(true));
        let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
        let cut = self.state.lock().cut.clone();
        let [to_near, to_far] = &[false; 2].map(AtomicBool::new);
        tokio::select! {
            () = self.pass(near_in, far_out, true, to_far, to_near) => {}
            () = self.pass(far_in, near_out, false, to_near, to_far) => {}
            () = cut.cancelled() => {}
        }
    }

    /// Test messages are small, so each arrives in one piece.
    async fn pass(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        is_outward: bool,
        is_doomed: &AtomicBool,
        dooms: &AtomicBool,
    ) {
        let mut piece = vec![0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut piece).await {
            let find = |piece: &[u8], text: &str| {
                piece[..len].windows(text.len()).position(|found| found == text.as_bytes())
            };
            if self.state.lock().cut_at.take_if(|text| find(&piece, text).is_some()).is_some() {
                return self.cut();
            }
            if is_doomed.load(Relaxed) {
                return self.cut();
            }
            if self.state.lock().cut_after.take_if(|text| find(&piece, text).is_some()).is_some() {
                dooms.store(true, Relaxed);
            }
            if self.state.lock().is_silent {
                continue;
            }
            if let Some([old, new]) = self.state.lock().rewrite
                && let Some(at) = find(&piece, old)
            {
                piece[at..][..new.len()].copy_from_slice(new.as_bytes());
            }
            match is_outward {
                true => self.count_request().await,
                false => self.count_answer().await,
            }
            if to.write_all(&piece[..len]).await.is_err() {
                return;
            }
        }
    }
}
