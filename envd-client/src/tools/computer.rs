//! `computer`.

use std::time::Duration;

use eip_settings::in_words;
use eip_spec::types::{self, *};
use eip_spec::{ErrorType, Method};
use schemars::JsonSchema;
use serde::Deserialize;

use super::budget::with_notes;
use super::{Answer, Failure, Picture, Reply, Workbench};

/// How long a program gets to draw what an action has caused.
const DRAWING_TIME: Duration = Duration::from_millis(300);

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Computer {
    /// One of screenshot, zoom, click, double_click, move, drag, scroll, type, key, read_clipboard and write_clipboard.
    action: Action,
    /// For zoom, the clicks, move, drag and scroll: pixels from the left of the last screenshot.
    x: Option<u32>,
    /// Pixels from its top.
    y: Option<u32>,
    /// Where a drag ends, or the right edge of a zoom.
    to_x: Option<u32>,
    /// Where a drag ends, or the bottom edge of a zoom.
    to_y: Option<u32>,
    /// For the clicks and drag: left, middle or right.
    #[serde(default)]
    button: Button,
    /// For scroll: up, down, left or right.
    #[serde(default)]
    direction: Direction,
    /// For scroll: how many steps of the wheel, up to 100. The default is 3.
    steps: Option<u16>,
    /// For type and write_clipboard. Typing goes to the window that has the focus.
    text: Option<String>,
    /// For key: keys to press together, such as `enter`, `page_down` or `control+shift+t`.
    keys: Option<String>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Action {
    Screenshot,
    Zoom,
    Click,
    DoubleClick,
    Move,
    Drag,
    Scroll,
    Type,
    Key,
    ReadClipboard,
    WriteClipboard,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Button {
    #[default]
    Left,
    Middle,
    Right,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Direction {
    Up,
    #[default]
    Down,
    Left,
    Right,
}

impl Computer {
    /// Refuses what the action lacks, and what it would drop.
    fn check(&self) -> Answer<()> {
        let needed: &[_] = match self.action {
            Action::Screenshot | Action::ReadClipboard => &[],
            Action::Click | Action::DoubleClick | Action::Move | Action::Scroll => &["x", "y"],
            Action::Zoom | Action::Drag => &["x", "y", "toX", "toY"],
            Action::Type | Action::WriteClipboard => &["text"],
            Action::Key => &["keys"],
        };
        for (name, is_given) in [
            ("x", self.x.is_some()),
            ("y", self.y.is_some()),
            ("toX", self.to_x.is_some()),
            ("toY", self.to_y.is_some()),
            ("text", self.text.is_some()),
            ("keys", self.keys.is_some()),
            ("steps", self.steps.is_some() && !matches!(self.action, Action::Scroll)),
        ] {
            if is_given != needed.contains(&name) {
                let verb = if is_given { "takes no" } else { "needs" };
                return Err(format!("that action {verb} {name}. Nothing was done").into());
            }
        }
        Ok(())
    }

    fn points(&self) -> [Point; 2] {
        [(self.x, self.y), (self.to_x, self.to_y)]
            .map(|(x, y)| Point::new(x.unwrap_or(0), y.unwrap_or(0)))
    }
}

impl Workbench {
    pub(super) async fn computer(&self, call: Computer) -> Answer<Reply> {
        call.check()?;
        // Held throughout, so that a picture shows what its own action did.
        let mut seen = self.seen.lock().await;
        let (session, text) = (&self.session, call.text.clone().unwrap_or_default());
        let done = match call.action {
            Action::Screenshot => return self.look(&mut seen).await,
            Action::ReadClipboard => return self.read_clipboard().await.map(Reply::from),
            Action::WriteClipboard => {
                return Ok(match session.call(ComputerWriteClipboard::new(text)).await?.effect {
                    Effect::Executed => String::from("The clipboard has the text.").into(),
                    effect => Reply::failure(format!("The effect on the clipboard is: {effect}.")),
                });
            }
            Action::Type => {
                let offered = &session.descriptor().available_methods;
                if !offered.iter().any(|name| name == Method::ComputerTypeText.name()) {
                    return Err("this desktop cannot type; use write_clipboard, and paste".into());
                }
                session.call(ComputerTypeText::new(text)).await?
            }
            Action::Key => {
                let keys = call.keys.iter().flat_map(|keys| keys.split('+')).map(key).collect();
                session.call(ComputerPressKeys { keys }).await?
            }
            Action::Zoom => {
                let [start, end] = call.points();
                let region = Region::new(start.x, start.y, end.x, end.y);
                let zoom = |id| session.zoom(ComputerZoom::new(id, region.clone()));
                let text = "A close view. Positions are still those of the last screenshot.";
                return Ok(with_picture(text.into(), self.in_view(&mut seen, zoom).await?.jpeg));
            }
            _ => self.in_view(&mut seen, |id| self.point(&call, id)).await?,
        };
        tokio::time::sleep(DRAWING_TIME).await;
        // The action must not be repeated because its picture has failed.
        let mut reply = self.look(&mut seen).await.unwrap_or_else(|failure| {
            let (Failure::Plain(why) | Failure::Unreached(why) | Failure::Doubt(why)) = failure;
            format!("There is no screenshot: {why}").into()
        });
        let outcome = match done.effect {
            Effect::Executed => "Done.",
            Effect::NotExecuted => "It was not done.",
            Effect::Partial => "Only a part of it was done.",
            _ => "It is unknown how much of it was done.",
        };
        let held = if done.input_cleanup_complete { "" } else { " A key or button may be down." };
        reply.text = format!("{outcome}{held} {}", reply.text);
        reply.is_error = done.effect != Effect::Executed;
        Ok(reply)
    }

    async fn look(&self, seen: &mut Option<Observation>) -> Answer<Reply> {
        let shot = self.session.screenshot(ComputerObserve::new()).await?;
        let Observation { width, height, .. } = *seen.insert(shot.about);
        Ok(with_picture(format!("The screenshot is {width}x{height}."), shot.jpeg))
    }

    /// A model may think for longer than an observation lasts. Another of the same size does as well.
    async fn in_view<T, F: Future<Output = crate::Result<T>>>(
        &self,
        seen: &mut Option<Observation>,
        act: impl Fn(String) -> F,
    ) -> Answer<T> {
        let last = seen.as_mut().ok_or("take a screenshot first: positions are its pixels")?;
        match act(last.observation_id.clone()).await {
            Err(error) if error.is(ErrorType::Conflict) => {
                let fresh = self.session.screenshot(ComputerObserve::new()).await?.about;
                if (fresh.width, fresh.height) != (last.width, last.height) {
                    return Err(format!("{}. Take a screenshot", in_words(error)).into());
                }
                *last = fresh;
                Ok(act(last.observation_id.clone()).await?)
            }
            done => Ok(done?),
        }
    }

    async fn point(&self, call: &Computer, id: String) -> crate::Result<ComputerActionResult> {
        let (session, [point, end]) = (&self.session, call.points());
        let button = match call.button {
            Button::Left => types::Button::Left,
            Button::Middle => types::Button::Middle,
            Button::Right => types::Button::Right,
        };
        match call.action {
            Action::Click => session.call(ComputerClick::new(id, point, button)).await,
            Action::DoubleClick => {
                session
                    .call(ComputerClick { count: 2, ..ComputerClick::new(id, point, button) })
                    .await
            }
            Action::Drag => session.call(ComputerDrag::new(id, point, end, button)).await,
            Action::Scroll => {
                let steps = i32::from(call.steps.unwrap_or(3));
                let (x, y) = match call.direction {
                    Direction::Up => (0, -steps),
                    Direction::Down => (0, steps),
                    Direction::Left => (-steps, 0),
                    Direction::Right => (steps, 0),
                };
                let unit = Some(ScrollUnit::Steps);
                session.call(ComputerScroll { unit, ..ComputerScroll::new(id, point, x, y) }).await
            }
            _ => session.call(ComputerMove::new(id, point)).await,
        }
    }

    async fn read_clipboard(&self) -> Answer {
        let text = self.session.call(ComputerReadClipboard::new()).await?.text;
        let Some(mut text) = text.filter(|text| !text.is_empty()) else {
            return Ok("[The clipboard has no text]".into());
        };
        let (len, kept) = (text.len(), text.floor_char_boundary(self.terms.max_result_bytes));
        text.truncate(kept);
        Ok(with_notes(text, (kept < len).then(|| format!("The first {kept} of {len} bytes"))))
    }
}

fn with_picture(text: String, jpeg: Vec<u8>) -> Reply {
    Reply { picture: Some(Picture { media_type: "image/jpeg", bytes: jpeg }), ..text.into() }
}

/// EIP's name for a key that a model spells as other tools do.
fn key(spelling: &str) -> String {
    let plain = spelling.trim().to_lowercase();
    match plain.strip_prefix("arrow").unwrap_or(&plain) {
        "ctrl" => "control",
        "cmd" | "super" | "win" => "meta",
        "return" => "enter",
        "esc" => "escape",
        "del" => "delete",
        "pageup" => "page_up",
        "pagedown" => "page_down",
        other => other,
    }
    .into()
}
