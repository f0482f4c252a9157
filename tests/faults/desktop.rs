//! The desktop on a real Xvfb, with results read from real programs: Tk, xterm and xclip.

use envd_client::spec::types::*;
use envd_client::tools::{Tool, Toolbox};
use envd_client::{Child, ErrorType, OutputStream, Session};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};

use crate::Suite;
use crate::conformance::{assert_passed, tool, with_outcome};
use crate::rig::*;

pub(crate) fn add(suite: &mut Suite) {
    let has = |name: &&str| std::path::Path::new("/usr/bin").join(name).exists();
    let can_run = ["Xvfb", "setxkbmap", "wish", "xclip", "xterm"].iter().all(has);
    macro_rules! cases {
        ($($case:ident,)*) => { $(suite.add(concat!("desktop::", stringify!($case)), can_run, $case);)* };
    }
    cases! {
        the_profile_is_met,
        a_program_gets_each_action_once_where_it_was_aimed,
        any_text_is_typed_in_any_layout,
        a_terminal_gets_any_text,
        nothing_stays_down,
        the_clipboard_goes_both_ways,
        a_lost_server_is_named,
        the_virtual_screen_is_private_and_ends_with_the_daemon,
        a_model_sees_and_steers,
    }
}

struct Desk {
    session: Session,
    daemon: Daemon,
    _scratch: Scratch,
}

/// The program of `desktop.tcl`.
struct Window {
    lines: Lines<BufReader<OutputStream>>,
    _child: Child,
}

impl Desk {
    async fn new() -> Self {
        let scratch = Scratch::new(json!({}));
        let locale = json!({ "LC_ALL": "C.UTF-8" });
        scratch.configure(
            json!({ "computer_use": true, "virtual_screen": "800x600", "environment": locale }),
        );
        let (daemon, session) = scratch.stdio("exec").await;
        Self { session, daemon, _scratch: scratch }
    }

    async fn window(&self) -> Window {
        self.session.write("window.tcl", include_str!("desktop.tcl")).await.unwrap();
        Window::of(&self.session, "exec wish window.tcl").await
    }

    async fn other_session(&self) -> Session {
        self.session.device().open_session().await.unwrap()
    }

    async fn type_text(&self, text: &str) {
        let typed = self.session.call(ComputerTypeText::new(text.into())).await.unwrap();
        assert_eq!(typed.effect, Effect::Executed);
    }

    async fn press(&self, keys: &[&str]) {
        act(&self.session, "press_keys", json!({ "keys": keys })).await;
    }

    async fn clipboard(&self) -> envd_client::Result<(ClipboardStatus, Option<String>)> {
        self.session.call(ComputerReadClipboard::new()).await.map(|it| (it.status, it.text))
    }

    fn server(&self) -> u32 {
        let name = |pid: &u32| std::fs::read_to_string(format!("/proc/{pid}/comm"));
        let mut all = self.daemon.descendants().into_iter();
        all.find(|pid| name(pid).is_ok_and(|name| name == "Xvfb\n")).unwrap()
    }
}

impl Window {
    async fn of(session: &Session, script: &str) -> Self {
        let child = session.shell(script).spawn().await.unwrap();
        let mut window = Self { lines: BufReader::new(child.stdout()).lines(), _child: child };
        window.prints("ready").await;
        window
    }

    async fn prints(&mut self, lines: &str) {
        for line in lines.split('\n') {
            assert_eq!(self.lines.next_line().await.unwrap().unwrap(), line);
        }
    }
}

/// At half the screen's size.
async fn observe(session: &Session) -> String {
    let half = ComputerObserve { max_dimension: 400, ..ComputerObserve::new() };
    session.screenshot(half).await.unwrap().about.observation_id
}

async fn act(session: &Session, verb: &str, params: Value) {
    let Value::Object(params) = params else { panic!("params are an object") };
    let result = session.call_json(&format!("computer.{verb}"), params).await.unwrap();
    assert_eq!(result["effect"], "executed");
}

async fn click(session: &Session, button: &str) {
    let (id, point) = (observe(session).await, json!({ "x": 10, "y": 10 }));
    act(session, "click", json!({ "observation_id": id, "point": point, "button": button })).await;
}

/// More characters that no key has than there are spare keys for.
fn foreign_text() -> String {
    format!("Hi, \"Zoë\"! <ÉÀß> żŻ €5 Привет {} ~^`|", String::from_iter('\u{4e00}'..'\u{4e80}'))
}

async fn the_profile_is_met() {
    let mut tool = tool();
    tool.args(["desktop", "--require", "desktop", "--strict", "--timeout", "60", "--daemon"]);
    tool.arg(envd()).args(["--", "--computer-use", "true", "--virtual-screen", "640x400"]);
    let output = tool.output().await.unwrap();
    assert_passed(&output, 36);
    assert_eq!(with_outcome(&output, "skipped").len(), 0);
}

async fn a_program_gets_each_action_once_where_it_was_aimed() {
    let desk = Desk::new().await;
    let (session, mut window) = (&desk.session, desk.window().await);
    let id = observe(session).await;
    let click = ComputerClick {
        count: 2,
        ..ComputerClick::new(id.clone(), Point::new(100, 30), Button::Left)
    };
    let context = session.context();
    for _ in 0..2 {
        session.call_with(context.clone(), click.clone()).await.unwrap();
    }
    window.prints("down 1 200 60\nup 1 200 60\ndown 1 200 60\nup 1 200 60").await;
    let drag = ComputerDrag::new(id.clone(), Point::new(5, 6), Point::new(399, 299), Button::Left);
    session.call(drag).await.unwrap();
    window.prints("down 1 10 12\nup 1 798 598").await;
    for (delta, button) in [(1, 5), (-1, 4)] {
        let scroll = ComputerScroll::new(id.clone(), Point::new(50, 50), 0, delta);
        session.call(ComputerScroll { unit: Some(ScrollUnit::Steps), ..scroll }).await.unwrap();
        window.prints(&format!("down {button} 100 100\nup {button} 100 100")).await;
    }
    desk.press(&["f5", "shift", "control"]).await;
    window.prints("chord").await;
}

async fn any_text_is_typed_in_any_layout() {
    let desk = Desk::new().await;
    let (mut window, text) = (desk.window().await, foreign_text() + "\nzy");
    for layout in ["us", "de", "ru"] {
        sh(&desk.session, &format!("setxkbmap {layout}")).await;
        let keymap = "xkbcomp -xkb $DISPLAY - | grep -c 'U4E' || true";
        let typist = desk.other_session().await;
        act(&typist, "type_text", json!({ "text": text })).await;
        typist.close().await.unwrap();
        click(&desk.session, "right").await;
        window.prints(&text).await;
        assert_eq!(sh(&desk.session, keymap).await, "0\n", "the spare keys were not given back");
    }
}

async fn a_terminal_gets_any_text() {
    let desk = Desk::new().await;
    let script =
        "mkfifo out; xterm -wf -geometry +0+0 -e sh -c 'exec >out; echo ready; cat' & cat out";
    let mut terminal = Window::of(&desk.session, script).await;
    // With no window manager, the keys go to the window under the pointer.
    click(&desk.session, "left").await;
    let text = foreign_text() + "\t🦀";
    desk.type_text(&format!("{text}\r\n")).await;
    terminal.prints(&text).await;
    let refused = desk.session.call(ComputerTypeText::new("a\u{1b}".into())).await.unwrap_err();
    assert_eq!(refused.error_type(), Some(ErrorType::InvalidParams));
    desk.type_text("b\n").await;
    terminal.prints("b").await;
}

async fn nothing_stays_down() {
    let desk = Desk::new().await;
    let mut window = desk.window().await;
    for ending in ["cancel", "timeout", "close"] {
        let session = desk.other_session().await;
        let (id, point) = (observe(&session).await, Point::new(10, 10));
        let drag = ComputerDrag {
            duration_ms: 3000,
            ..ComputerDrag::new(id, point.clone(), point, Button::Left)
        };
        let context =
            Context { timeout_ms: (ending == "timeout").then_some(2000), ..session.context() };
        let cancel = OperationCancel::new(context.operation_id.clone());
        let (dragged, ()) = tokio::join!(session.call_with(context, drag), async {
            window.prints("down 1 20 20").await;
            match ending {
                "cancel" => drop(session.call(cancel).await.unwrap()),
                "close" => session.close().await.unwrap(),
                _ => {}
            }
        });
        window.prints("up 1 20 20").await;
        if ending != "close" {
            let dragged = dragged.unwrap();
            assert_eq!((dragged.effect, dragged.input_cleanup_complete), (Effect::Partial, true));
        }
    }
    // Typing that is cut short leaves no Shift down.
    let context = desk.session.context();
    let cancel = OperationCancel::new(context.operation_id.clone());
    let text = ComputerTypeText::new(format!("\t{}", "AŻ".repeat(5000)));
    desk.session.write("w.tcl", "bind . <Key> {puts key; bind . <Key> {}}; tkwait visibility .; focus -force .; update; puts ready").await.unwrap();
    let mut other = Window::of(&desk.session, "exec wish w.tcl").await;
    let (typed, _) = tokio::join!(desk.session.call_with(context, text), async {
        other.prints("key").await;
        desk.session.call(cancel).await.unwrap()
    });
    assert!(typed.unwrap().input_cleanup_complete);
    desk.press(&["shift", "a"]).await;
}

async fn the_clipboard_goes_both_ways() {
    let desk = Desk::new().await;
    let (mut window, writer) = (desk.window().await, desk.other_session().await);
    act(&writer, "write_clipboard", json!({ "text": "żółw 中" })).await;
    assert_eq!(sh(&desk.session, "xclip -selection clipboard -o").await, "żółw 中");
    // Tk hands this much over in pieces.
    desk.press(&["f2"]).await;
    window.prints("copied").await;
    assert_eq!(desk.clipboard().await.unwrap(), (ClipboardStatus::Text, Some("ż\n".repeat(3000))));

    let own = async |form: &str, len: u32| {
        let xclip = "xclip -selection clipboard";
        let script = format!(
            "yes | head -c {len} | {xclip} -t {form} -quiet >/dev/null 2>&1 &
             until [ $({xclip} -o -t {form} | wc -c) = {len} ]; do :; done; echo ready; wait"
        );
        Window::of(&desk.session, &script).await
    };
    let _picture = own("image/png", 10).await;
    assert_eq!(desk.clipboard().await.unwrap(), (ClipboardStatus::NoText, None));
    let _novel = own("UTF8_STRING", 3_000_000).await;
    for _ in 0..2 {
        let error = desk.clipboard().await.unwrap_err();
        assert_eq!(error.error_type(), Some(ErrorType::QuotaExceeded), "{error}");
    }

    act(&writer, "write_clipboard", json!({ "text": "" })).await;
    assert_eq!(desk.clipboard().await.unwrap(), (ClipboardStatus::Text, Some(String::new())));
    writer.close().await.unwrap();
    assert_eq!(desk.clipboard().await.unwrap(), (ClipboardStatus::NoContent, None));
}

async fn a_lost_server_is_named() {
    let desk = Desk::new().await;
    let (session, mut window) = (&desk.session, desk.window().await);
    let (id, point) = (observe(session).await, Point::new(10, 10));
    let drag = ComputerDrag::new(id.clone(), point.clone(), point.clone(), Button::Left);
    let (dragged, ()) =
        tokio::join!(session.call(ComputerDrag { duration_ms: 3000, ..drag }), async {
            window.prints("down 1 20 20").await;
            kill(Pid::from_raw(desk.server().cast_signed()), Signal::SIGTERM).unwrap();
        });
    let dragged = dragged.unwrap();
    assert_eq!((dragged.effect, dragged.input_cleanup_complete), (Effect::Unknown, false));
    for error in [
        session.screenshot(ComputerObserve::new()).await.unwrap_err(),
        session.call(ComputerMove::new(id, point)).await.unwrap_err(),
        desk.clipboard().await.unwrap_err(),
    ] {
        let is_clear = error.to_string().contains("the X server is gone");
        assert!(error.error_type() == Some(ErrorType::ProviderUnavailable) && is_clear, "{error}");
    }
    assert_eq!(sh(session, "echo still here").await, "still here\n");
}

async fn the_virtual_screen_is_private_and_ends_with_the_daemon() {
    let mut desk = Desk::new().await;
    let stranger = "XAUTHORITY=absent setxkbmap -query >/dev/null 2>&1 || echo refused";
    assert_eq!(sh(&desk.session, stranger).await, "refused\n");
    let (server, _window) = (desk.server(), desk.window().await);
    desk.daemon.child.kill().await.unwrap();
    eventually(|| is_alive(server), |is_alive| !is_alive).await;
}

async fn a_model_sees_and_steers() {
    let desk = Desk::new().await;
    let mut window = desk.window().await;
    let toolbox = Toolbox::open(desk.session.clone(), ".", &[Tool::Computer]).await.unwrap();
    let call = async |arguments| toolbox.call("computer", arguments).await;
    let click = json!({ "action": "click", "x": 7, "y": 9 });
    assert!(call(click.clone()).await.text.starts_with("take a screenshot first"));
    let before = call(json!({ "action": "screenshot" })).await;
    assert_eq!(before.text, "The screenshot is 800x600.");
    // These push its observation out, as time would.
    for _ in 0..16 {
        observe(&desk.session).await;
    }
    call(click).await;
    window.prints("down 1 7 9\nup 1 7 9").await;
    let refused = call(json!({ "action": "type", "text": "no", "x": 1 })).await;
    assert!(refused.is_error && refused.text.contains("takes no x"), "{}", refused.text);
    let after = call(json!({ "action": "type", "text": "Grüße" })).await;
    assert_eq!((&*after.text, after.is_error), ("Done. The screenshot is 800x600.", false));
    assert_ne!(after.picture.unwrap(), before.picture.unwrap());
    call(json!({ "action": "click", "button": "right", "x": 7, "y": 9 })).await;
    call(json!({ "action": "key", "keys": "Ctrl+Shift+F5" })).await;
    window.prints("Grüße\nchord").await;
    let close = call(json!({ "action": "zoom", "x": 0, "y": 0, "toX": 50, "toY": 20 })).await;
    assert!(close.picture.unwrap().bytes.starts_with(b"\xff\xd8"));
    call(json!({ "action": "write_clipboard", "text": "kept" })).await;
    assert_eq!(call(json!({ "action": "read_clipboard" })).await.text, "kept");
}
