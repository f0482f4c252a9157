//! The clipboard. X stores no text: its owner hands it to each program that asks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use x11rb::connection::Connection;
use x11rb::protocol::Event;
use x11rb::protocol::xproto::{
    self, Atom, AtomEnum, ConnectionExt as _, CreateWindowAux, EventMask, PropMode, Property,
    SelectionNotifyEvent, SelectionRequestEvent, Window, WindowClass,
};
use x11rb::wrapper::ConnectionExt as _;
use x11rb::{CURRENT_TIME, NONE};

use super::link::{Attempt, Link, unavailable};
use super::{MAX_TEXT_BYTES, invalid, own_link, take_turn};
use crate::base::Outcome;
use crate::base::threads::blocking;
use crate::methods::Op;

/// How long the owner gets to hand its text over.
const PATIENCE: Duration = Duration::from_secs(10);
/// More than the longest text that can be read, even if that is all CRLF.
const KEPT_WORDS: u16 = 8200;

x11rb::atom_manager! {
    Atoms: AtomsCookie {
        CLIPBOARD,
        INCR,
        TARGETS,
        UTF8_STRING,
        PLAIN_TEXT: b"text/plain;charset=utf-8",
    }
}

/// A window of our own, to own the clipboard or to be handed its text.
struct Clerk {
    link: Arc<Link>,
    window: Window,
    atoms: Atoms,
}

/// A Session's text on the clipboard. It is withdrawn on drop.
#[derive(Debug)]
pub(super) struct Offer(Arc<Link>);

impl Drop for Offer {
    fn drop(&mut self) {
        self.0.hang_up();
    }
}

pub(crate) fn read_clipboard(
    op: &Op,
    ComputerReadClipboard { max_bytes }: ComputerReadClipboard,
) -> Outcome<ComputerReadClipboardResult> {
    let (status, text) = Clerk::new(op)?.read()?;
    let text = text.map(|text| text.replace("\r\n", "\n"));
    if text.as_ref().is_some_and(|text| text.len() as u64 > max_bytes.into()) {
        let why = format!("the clipboard has more than {max_bytes} bytes of text");
        return Err(Error::new(ErrorType::QuotaExceeded, why).with_field("max_bytes"));
    }
    Ok(ComputerReadClipboardResult { status, text })
}

pub(crate) async fn write_clipboard(
    op: Op,
    ComputerWriteClipboard { text }: ComputerWriteClipboard,
) -> Outcome<ComputerWriteClipboardResult> {
    if text.len() > MAX_TEXT_BYTES || text.contains('\0') {
        return Err(invalid(
            "text",
            format!("the text may have {MAX_TEXT_BYTES} bytes, and no NUL"),
        ));
    }
    let turn = take_turn(&op).await?;
    blocking(move || {
        let (_turn, clerk) = (turn, Clerk::new(&op)?);
        op.check()?;
        let offer = clerk.offer(text.replace("\r\n", "\n"))?;
        op.resources.seat.lock().offer = Some(offer);
        Ok(ComputerWriteClipboardResult::new(op.succeeded(), Effect::Executed, true))
    })
    .await
}

impl Clerk {
    fn new(op: &Op) -> Attempt<Self> {
        let link = own_link(op)?;
        let (window, atoms) = (link.generate_id()?, Atoms::new(&*link)?.reply()?);
        let (class, events) = (
            WindowClass::INPUT_ONLY,
            CreateWindowAux::new().event_mask(EventMask::PROPERTY_CHANGE),
        );
        link.create_window(0, window, link.root(), 0, 0, 1, 1, 0, class, 0, &events)?.check()?;
        Ok(Self { link: link.into(), window, atoms })
    }

    fn read(&self) -> Attempt<(ClipboardStatus, Option<String>)> {
        if self.link.get_selection_owner(self.atoms.CLIPBOARD)?.reply()?.owner == NONE {
            return Ok((ClipboardStatus::NoContent, None));
        }
        let deadline = Instant::now() + PATIENCE;
        let text = match self.fetch(self.atoms.UTF8_STRING, deadline)? {
            // What was cut is too long anyway, and may end within a character.
            Some(bytes) if bytes.len() >= 4 * usize::from(KEPT_WORDS) => {
                Some(String::from_utf8_lossy(&bytes).into())
            }
            Some(bytes) => String::from_utf8(bytes).ok(),
            None => (self.fetch(AtomEnum::STRING.into(), deadline)?)
                .map(|latin1| latin1.into_iter().map(char::from).collect()),
        };
        Ok((if text.is_some() { ClipboardStatus::Text } else { ClipboardStatus::NoText }, text))
    }

    /// The start of the content, if its owner has it in that `form`.
    fn fetch(&self, form: Atom, deadline: Instant) -> Attempt<Option<Vec<u8>>> {
        let Self { link, window, atoms } = self;
        let wait_for = |is_it: &dyn Fn(&Event) -> bool| loop {
            match link.next_event(Some(deadline))? {
                Some(event) if is_it(&event) => return Attempt::Ok(()),
                Some(_) => {}
                None => {
                    return Err(unavailable("the program that has the clipboard does not answer"));
                }
            }
        };
        // Deleting a piece asks for the next.
        let take = || {
            let piece =
                link.get_property(false, *window, form, AtomEnum::ANY, 0, KEPT_WORDS.into());
            link.delete_property(*window, form)?;
            Attempt::Ok(piece?.reply()?)
        };
        link.convert_selection(*window, atoms.CLIPBOARD, form, form, CURRENT_TIME)?;
        wait_for(&|event| matches!(event, Event::SelectionNotify(_)))?;
        let whole = take()?;
        if whole.type_ != atoms.INCR {
            return Ok((whole.type_ == form).then_some(whole.value));
        }
        // It is read to its end, since an owner that is left waiting may serve nobody else.
        let mut bytes = Vec::new();
        loop {
            wait_for(
                &|it| matches!(it, Event::PropertyNotify(it) if it.state == Property::NEW_VALUE),
            )?;
            let piece = take()?;
            if piece.value.is_empty() {
                return Ok((piece.type_ == form).then_some(bytes));
            }
            bytes.extend(piece.value);
            bytes.truncate(4 * usize::from(KEPT_WORDS));
        }
    }

    /// Its thread ends when the clipboard has another owner, so a desktop has one at most.
    fn offer(self, text: String) -> Attempt<Offer> {
        let (offer, window, clipboard) =
            (Offer(self.link.clone()), self.window, self.atoms.CLIPBOARD);
        let (owned, is_owner) = std::sync::mpsc::channel();
        let serve = move || {
            let taken = self.link.set_selection_owner(window, clipboard, CURRENT_TIME);
            // The caller is waiting.
            _ = owned.send(taken.map_err(Into::into).and_then(|it| it.check()));
            loop {
                match self.link.next_event(None)? {
                    Some(Event::SelectionRequest(request)) => self.answer(&request, &text)?,
                    Some(Event::SelectionClear(_)) => return Attempt::Ok(()),
                    _ => {}
                }
            }
        };
        let no_thread = || Error::new(ErrorType::Busy, "there is no thread to serve the clipboard");
        std::thread::Builder::new().spawn(serve).map_err(|_| no_thread())?;
        is_owner.recv().map_err(|_| no_thread())??;
        Ok(offer)
    }

    fn answer(&self, request: &SelectionRequestEvent, text: &str) -> Attempt<()> {
        let &SelectionRequestEvent { time, requestor, selection, target, property, .. } = request;
        let latin1: Option<Vec<u8>> = text.chars().map(|it| it.try_into().ok()).collect();
        let forms = [
            (self.atoms.UTF8_STRING, Some(text.as_bytes())),
            (self.atoms.PLAIN_TEXT, Some(text.as_bytes())),
            (AtomEnum::STRING.into(), latin1.as_deref()),
        ];
        let mut forms = forms.into_iter().filter_map(|(form, bytes)| Some((form, bytes?)));
        // An old program names no property.
        let mut property = if property == NONE { target } else { property };
        if target == self.atoms.TARGETS {
            let all: Vec<_> = forms.map(|(form, _)| form).chain([target]).collect();
            self.link.change_property32(
                PropMode::REPLACE,
                requestor,
                property,
                AtomEnum::ATOM,
                &all,
            )?;
        } else if let Some((_, bytes)) = forms.find(|&(form, _)| form == target) {
            self.link.change_property8(PropMode::REPLACE, requestor, property, target, bytes)?;
        } else {
            property = NONE;
        }
        let (response_type, sequence) = (xproto::SELECTION_NOTIFY_EVENT, 0);
        let done = SelectionNotifyEvent {
            response_type,
            sequence,
            time,
            requestor,
            selection,
            target,
            property,
        };
        self.link.send_event(false, requestor, EventMask::NO_EVENT, done)?;
        Ok(())
    }
}
