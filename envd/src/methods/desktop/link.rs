//! A connection to the X server, on which no wait for an answer is endless.

use std::io::{self, IoSlice};
use std::net::{TcpStream, ToSocketAddrs};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use eip_settings::in_words;
use eip_spec::{Error, ErrorType};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Shutdown, shutdown};
use x11rb::connection::{Connection, RequestConnection};
use x11rb::errors::{ConnectionError, ReplyError, ReplyOrIdError};
use x11rb::protocol::randr::ConnectionExt as _;
use x11rb::protocol::xkb::ConnectionExt as _;
use x11rb::protocol::xproto::{ConnectionExt as _, Screen, Window};
use x11rb::protocol::{Event, randr, shm, xkb, xtest};
use x11rb::reexports::x11rb_protocol::parse_display::{ConnectAddress, parse_display};
use x11rb::reexports::x11rb_protocol::xauth::get_auth;
use x11rb::rust_connection::{DefaultStream, PollMode, RustConnection, Stream};
use x11rb::utils::RawFdContainer;

/// How long the X server may be silent.
const PATIENCE: Duration = Duration::from_secs(10);
pub(super) const COOKIE_KIND: &[u8] = b"MIT-MAGIC-COOKIE-1";

/// Where the X server is.
#[derive(Default)]
pub(super) enum Display {
    /// `DISPLAY` and `XAUTHORITY` say.
    #[default]
    Inherited,
    Own {
        name: String,
        cookie: [u8; 16],
    },
}

impl std::fmt::Debug for Display {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Display")
    }
}

#[derive(Debug)]
pub(super) struct Link {
    connection: RustConnection<Socket>,
    screen: usize,
    /// Whether the server takes a file to put a picture in.
    pub(super) shares_memory: bool,
}

impl Deref for Link {
    type Target = RustConnection<Socket>;

    fn deref(&self) -> &Self::Target {
        &self.connection
    }
}

impl Link {
    pub(super) fn open(display: &Display) -> Attempt<Self> {
        let (name, cookie) = match display {
            Display::Inherited => (std::env::var("DISPLAY").unwrap_or_default(), None),
            Display::Own { name, cookie } => (name.clone(), Some(cookie)),
        };
        if name.is_empty() {
            return Err(unavailable("DISPLAY is not set; name an X server in it"));
        }
        let mut link = Self::connect(&name, cookie).map_err(|cause| {
            let cause = in_words(cause);
            unavailable(format!("the X server at DISPLAY={name:.64} cannot be reached: {cause}"))
        })?;
        link.check_server()?;
        link.shares_memory &= link.has(shm::X11_EXTENSION_NAME)?;
        Ok(link)
    }

    fn connect(name: &str, cookie: Option<&[u8; 16]>) -> io::Result<Self> {
        let malformed = || io::Error::other("that is no display, as :0 is");
        // Its number is added to 6000, for a port.
        let display = parse_display(Some(name)).ok().filter(|it| it.display <= u16::MAX - 6000);
        let display = display.ok_or_else(malformed)?;
        let address = display.connect_instruction().next().ok_or_else(malformed)?;
        let (stream, (family, host)) = match &address {
            ConnectAddress::Hostname(host, port) => {
                let mut all = (*host, *port).to_socket_addrs()?;
                let first =
                    TcpStream::connect_timeout(&all.next().ok_or_else(malformed)?, PATIENCE);
                let socket = all.fold(first, |socket, next| {
                    socket.or_else(|_| TcpStream::connect_timeout(&next, PATIENCE))
                })?;
                socket.set_nodelay(true)?;
                DefaultStream::from_tcp_stream(socket)?
            }
            // A server that may not write that folder has only the abstract socket.
            ConnectAddress::Socket(path) => {
                DefaultStream::from_unix_stream(UnixStream::connect(path).or_else(|_| {
                    UnixStream::connect_addr(&SocketAddr::from_abstract_name(path)?)
                })?)?
            }
            _ => return Err(malformed()),
        };
        let (kind, secret) = match cookie {
            Some(cookie) => (COOKIE_KIND.into(), cookie.into()),
            // The server may let us in without one.
            None => get_auth(family, &host, display.display).ok().flatten().unwrap_or_default(),
        };
        let screen = display.screen.into();
        let connection =
            RustConnection::connect_to_stream_with_auth_info(Socket(stream), screen, kind, secret)
                .map_err(|cause| io::Error::other(cause.to_string().replace('\n', "")))?;
        Ok(Self { connection, screen, shares_memory: matches!(address, ConnectAddress::Socket(_)) })
    }

    fn check_server(&self) -> Attempt<()> {
        if self.has("XWAYLAND")? {
            return Err(unavailable(
                "the X server is XWayland, which shows and steers only some windows; use Xorg or Xvfb",
            ));
        }
        for name in [xtest::X11_EXTENSION_NAME, randr::X11_EXTENSION_NAME, xkb::X11_EXTENSION_NAME]
        {
            if !self.has(name)? {
                return Err(unavailable(format!("the X server lacks the extension {name}")));
            }
        }
        let randr = self.randr_query_version(1, 5)?.reply()?;
        if (randr.major_version, randr.minor_version) < (1, 5)
            || !self.xkb_use_extension(1, 0)?.reply()?.supported
        {
            return Err(unavailable("the X server is too old: it needs RandR 1.5 and XKB 1.0"));
        }
        Ok(())
    }

    fn has(&self, extension: &'static str) -> Attempt<bool> {
        Ok(self.extension_information(extension)?.is_some())
    }

    pub(super) fn screen(&self) -> &Screen {
        // The connection has checked this number.
        &self.setup().roots[self.screen]
    }

    pub(super) fn root(&self) -> Window {
        self.screen().root
    }

    /// Returns when the server has carried out all that was sent.
    pub(super) fn sync(&self) -> Attempt<()> {
        self.get_input_focus()?.reply()?;
        Ok(())
    }

    /// Gives `None` at the `deadline`. Only one thread may use this connection.
    pub(super) fn next_event(&self, deadline: Option<Instant>) -> Attempt<Option<Event>> {
        self.flush()?;
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            if let Some(event) = self.poll_for_event()? {
                return Ok(Some(event));
            }
            self.stream().wait(PollFlags::POLLIN, deadline).map_err(ConnectionError::from)?;
        }
        Ok(None)
    }

    /// Ends the connection, also for a thread that waits on it.
    pub(super) fn hang_up(&self) {
        // The server may have done so.
        _ = shutdown(self.stream().0.as_raw_fd(), Shutdown::Both);
    }
}

#[derive(Debug)]
pub(super) struct Socket(DefaultStream);

impl Socket {
    /// Tells whether it was ready in time.
    fn wait(&self, flags: PollFlags, deadline: Option<Instant>) -> io::Result<bool> {
        loop {
            // Rounded up, since `poll` counts whole milliseconds.
            let left = deadline.map(|it| {
                it.saturating_duration_since(Instant::now()) + Duration::from_micros(999)
            });
            let timeout = left.and_then(|left| left.try_into().ok()).unwrap_or(PollTimeout::NONE);
            match poll(&mut [PollFd::new(self.0.as_fd(), flags)], timeout) {
                Err(nix::Error::EINTR) => {}
                ready => return Ok(ready? > 0),
            }
        }
    }
}

impl Stream for Socket {
    fn poll(&self, mode: PollMode) -> io::Result<()> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::POLLIN, mode.readable());
        flags.set(PollFlags::POLLOUT, mode.writable());
        let is_ready = self.wait(flags, Some(Instant::now() + PATIENCE))?;
        is_ready.then_some(()).ok_or_else(|| io::ErrorKind::TimedOut.into())
    }

    fn read(&self, buffer: &mut [u8], files: &mut Vec<RawFdContainer>) -> io::Result<usize> {
        self.0.read(buffer, files)
    }

    fn write(&self, bytes: &[u8], files: &mut Vec<RawFdContainer>) -> io::Result<usize> {
        self.0.write(bytes, files)
    }

    fn write_vectored(
        &self,
        slices: &[IoSlice],
        files: &mut Vec<RawFdContainer>,
    ) -> io::Result<usize> {
        self.0.write_vectored(slices, files)
    }
}

/// The protocol's error, in a type that those of the X library turn into.
pub(super) struct Fault(pub(super) Error);

pub(super) type Attempt<T> = Result<T, Fault>;

pub(super) fn unavailable(why: impl Into<String>) -> Fault {
    Fault(Error::new(ErrorType::ProviderUnavailable, why.into()))
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        fault.0
    }
}

impl From<ConnectionError> for Fault {
    fn from(error: ConnectionError) -> Self {
        unavailable(match error {
            ConnectionError::IoError(cause) if cause.kind() == io::ErrorKind::TimedOut => {
                format!("the X server has not answered for {PATIENCE:?}; it hangs, or is grabbed")
            }
            ConnectionError::IoError(_) => {
                "the X server is gone; once it is back, open a new Session".into()
            }
            other => format!("the X server cannot be understood: {other}"),
        })
    }
}

impl From<ReplyError> for Fault {
    fn from(error: ReplyError) -> Self {
        ReplyOrIdError::from(error).into()
    }
}

impl From<ReplyOrIdError> for Fault {
    fn from(error: ReplyOrIdError) -> Self {
        match error {
            ReplyOrIdError::ConnectionError(error) => error.into(),
            ReplyOrIdError::X11Error(error) => unavailable(format!(
                "the X server refused {} ({:?})",
                error.request_name.unwrap_or("a request"),
                error.error_kind
            )),
            ReplyOrIdError::IdsExhausted => {
                unavailable("this Session has used up its X ids; open a new one")
            }
        }
    }
}
