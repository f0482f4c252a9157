//! Waits until the program that has the focus has read the keys and notices that it was sent.

use std::time::{Duration, Instant};

use eip_spec::{Error, ErrorType};
use procfs_core::FromRead;
use procfs_core::process::Stat;
use x11rb::errors::ReplyError;
use x11rb::protocol::Event;
use x11rb::protocol::res::{ClientIdMask, ClientIdSpec, ConnectionExt as _};
use x11rb::protocol::xproto::{
    Atom, AtomEnum, ChangeWindowAttributesAux, ClientMessageEvent, ConnectionExt as _, EventMask,
    InputFocus, Window,
};
use x11rb::{CURRENT_TIME, NONE};

use super::link::{Attempt, Link};
use super::own_link;
use crate::base::Outcome;
use crate::methods::Op;

/// The least that a program gets which cannot be asked.
const PAUSE: Duration = Duration::from_millis(300);
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

x11rb::atom_manager! {
    Atoms: AtomsCookie {
        WM_PROTOCOLS,
        _NET_WM_PING,
    }
}

/// What shows that a program has caught up.
enum Sign {
    /// It handles its events in order, so this window's answer to a ping comes after the keys.
    Pong(Window),
    /// For the length of a pause, the server has been prompt, and this process, if known, asleep.
    Rest(Option<u32>),
}

pub(super) fn wait_until_read(
    op: &Op,
    patience: Duration,
    check: impl Fn() -> Outcome<()>,
) -> Attempt<()> {
    let (link, began) = (own_link(op)?, Instant::now());
    let atoms = Atoms::new(&*link)?.reply()?;
    let sign = match ask(&link, &atoms) {
        // Its window has gone.
        Err(ReplyError::X11Error(_)) => Sign::Rest(None),
        sign => sign?,
    };
    let mut last_work = Instant::now();
    while began.elapsed() < patience {
        check()?;
        let has_read = match (&sign, link.next_event(Some(Instant::now() + CHECK_INTERVAL))?) {
            (&Sign::Pong(window), Some(Event::ClientMessage(pong))) => {
                pong.data.as_data32()[..3] == [atoms._NET_WM_PING, CURRENT_TIME, window]
            }
            (&Sign::Pong(window), Some(Event::DestroyNotify(gone))) => gone.window == window,
            (Sign::Pong(_), _) => false,
            (Sign::Rest(pid), _) => {
                // A program also sleeps while it waits for a server that is busy, as with loading a font.
                let asked = Instant::now();
                link.sync()?;
                if asked.elapsed() > CHECK_INTERVAL || pid.is_some_and(is_awake) {
                    last_work = Instant::now();
                }
                last_work.elapsed() >= PAUSE
            }
        };
        if has_read {
            return Ok(());
        }
    }
    Err(Error::new(ErrorType::Timeout, "the program does not read its keys").into())
}

fn is_awake(pid: u32) -> bool {
    Stat::from_file(format!("/proc/{pid}/stat"))
        .is_ok_and(|stat| matches!(stat.state, 'R' | 'D' | 'T'))
}

/// Goes up from the window that gets the keys, and pings the first that says that it answers.
fn ask(link: &Link, atoms: &Atoms) -> Result<Sign, ReplyError> {
    let mut window = link.get_input_focus()?.reply()?.focus;
    if window == Window::from(InputFocus::POINTER_ROOT) {
        window = link.root();
        while let child @ 1.. = link.query_pointer(window)?.reply()?.child {
            window = child;
        }
    }
    let receiver = window;
    while window != NONE {
        if numbers(link, window, atoms.WM_PROTOCOLS)?.contains(&atoms._NET_WM_PING) {
            // The answer goes to the root window.
            for (watched, events) in [
                (link.root(), EventMask::SUBSTRUCTURE_NOTIFY),
                (window, EventMask::STRUCTURE_NOTIFY),
            ] {
                let attributes = ChangeWindowAttributesAux::new().event_mask(events);
                link.change_window_attributes(watched, &attributes)?.check()?;
            }
            let ping = [atoms._NET_WM_PING, CURRENT_TIME, window, 0, 0];
            let message = ClientMessageEvent::new(32, window, atoms.WM_PROTOCOLS, ping);
            link.send_event(false, window, EventMask::NO_EVENT, message)?.check()?;
            return Ok(Sign::Pong(window));
        }
        window = link.query_tree(window)?.reply()?.parent;
    }
    Ok(Sign::Rest(owner(link, receiver)))
}

/// The server knows the process of a client on its own machine, if it has the extension X-Resource.
fn owner(link: &Link, window: Window) -> Option<u32> {
    // To that extension, no window means every client.
    let client = Some(window).filter(|&it| it != NONE)?;
    let asked = [ClientIdSpec { client, mask: ClientIdMask::LOCAL_CLIENT_PID }];
    link.res_query_client_ids(&asked).ok()?.reply().ok()?.ids.pop()?.value.pop()
}

fn numbers(link: &Link, window: Window, property: Atom) -> Result<Vec<u32>, ReplyError> {
    let reply = link.get_property(false, window, property, AtomEnum::ANY, 0, 64)?.reply()?;
    Ok(reply.value32().into_iter().flatten().collect())
}
