//! The desktop, as far as the wire shows it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::prelude::*;

cases! {
    "DESK-1" a_target_is_observed_by_its_id,
    "DESK-2" a_picture_is_a_jpeg_of_the_stated_size,
    "DESK-2" a_file_is_no_picture,
    "DESK-3" a_session_keeps_its_own_last_sixteen,
    "DESK-4" a_zoom_has_the_screens_own_pixels,
    "DESK-5" a_point_lies_in_the_picture,
    "DESK-6" an_action_is_replayed,
    "DESK-7" a_drag_that_runs_out_of_time_lets_go,
    "DESK-8" a_scroll_is_bounded_and_has_a_listed_unit,
    "DESK-9" keys_have_exact_names,
    "DESK-10" typed_text_is_bounded,
    "DESK-11" the_clipboard_is_shared_and_never_cut,
}

/// For a case that changes the desktop. Launched daemons may share one, and a running daemon's may be in use.
fn acting(lab: &Lab) -> Check<(Host, MutexGuard<'static, ()>)> {
    static TURN: Mutex<()> = Mutex::new(());
    let (turn, host) = (TURN.lock().unwrap_or_else(PoisonError::into_inner), lab.session()?);
    skip_unless(host.daemon.is_some(), "it would steer the desktop, so it needs --daemon")?;
    Ok((host, turn))
}

/// Downloads the picture of a result, and gives its width and height.
fn fetch(host: &mut Host, result: &Value) -> Check<Option<[u64; 2]>> {
    let jpeg = host.download(&result["reader"])?;
    host.same(&result["size_bytes"], jpeg.len())?;
    let completion = json!({ "completion": { "digest": digest(&jpeg) } });
    host.gives("computer.close_observation", json!({ "reader": result["reader"] }), completion)?;
    Ok(jpeg_size(&jpeg))
}

/// From the frame's header, which follows the segments of tables.
fn jpeg_size(jpeg: &[u8]) -> Option<[u64; 2]> {
    let mut rest = jpeg.strip_prefix(b"\xff\xd8")?;
    loop {
        let word = |at: usize| Some(u16::from_be_bytes(*rest.get(at..)?.first_chunk()?));
        if (0xffc0..=0xffc2).contains(&word(0)?) {
            return Some([word(7)?.into(), word(5)?.into()]);
        }
        rest = rest.get(2 + usize::from(word(2)?)..)?;
    }
}

fn observe(host: &mut Host) -> Check<Value> {
    let result = host.ok("computer.observe", json!({ "max_dimension": 256 }))?;
    fetch(host, &result).map(|_| result["observation"].clone())
}

fn target_of(host: &mut Host, seen: &Value) -> Check<Value> {
    let all = host.ok("computer.describe", json!({}))?;
    let found = items(&all["targets"]).iter().find(|it| it["target_id"] == seen["target_id"]);
    found.cloned().ok_or_else(|| host.fault("the observation's target", &all))
}

fn at(seen: &Value, x: u64, y: u64) -> Value {
    json!({ "observation_id": seen["observation_id"], "point": { "x": x, "y": y } })
}

fn region(seen: &Value, [left, top, right, bottom]: [u64; 4]) -> Value {
    let region = json!({ "left": left, "top": top, "right": right, "bottom": bottom });
    json!({ "observation_id": seen["observation_id"], "region": region, "max_dimension": 2048 })
}

fn unposted(kind: &str) -> Value {
    json!({ "error_type": kind, "dispatch_stage": "pre_dispatch" })
}

fn executed() -> Value {
    json!({ "effect": "executed", "input_cleanup_complete": true, "receipt": { "outcome": "succeeded" } })
}

fn a_target_is_observed_by_its_id(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let all = host.gives("computer.describe", json!({}), json!({ "observe_ready": true }))?;
    let target = json!({ "target_id": all["targets"][0]["target_id"] });
    host.gives("computer.observe", target.clone(), json!({ "observation": target }))?;
    host.fails("computer.observe", json!({ "target_id": "absent" }), "conflict").map(drop)
}

fn a_picture_is_a_jpeg_of_the_stated_size(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let result = host.ok("computer.observe", json!({ "max_dimension": 300 }))?;
    let (seen, size) = (&result["observation"], fetch(&mut host, &result)?);
    host.same(&seen["mime_type"], "image/jpeg")?;
    let target = target_of(&mut host, seen)?;
    let [[width, height], [across, down]] =
        [seen, &target].map(|it| [number(&it["width"]), number(&it["height"])]);
    host.same(size, [width, height])?;
    let has_its_shape = (width * down).abs_diff(height * across) <= across.max(down);
    host.that(has_its_shape && width.max(height) <= 300, "the target's shape, within 300", seen)
}

fn a_file_is_no_picture(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "text")?;
    let reader = host.reader("f", json!({}))?;
    host.download(&reader)?;
    host.fails("computer.close_observation", json!({ "reader": reader }), "invalid_handle")
        .map(drop)
}

fn a_session_keeps_its_own_last_sixteen(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let all = (0..17).map(|_| observe(&mut host)).collect::<Check<Vec<_>>>()?;
    host.fails("computer.zoom", region(&all[0], [0, 0, 8, 8]), "conflict")?;
    host.ok("computer.zoom", region(&all[1], [0, 0, 8, 8]))?;
    host.open_session()?;
    host.fails("computer.zoom", region(&all[16], [0, 0, 8, 8]), "conflict").map(drop)
}

fn a_zoom_has_the_screens_own_pixels(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let seen = observe(&mut host)?;
    let (across, width) = (number(&target_of(&mut host, &seen)?["width"]), number(&seen["width"]));
    let result = host.ok("computer.zoom", region(&seen, [0, 0, 32, 16]))?;
    let (image, size) = (&result["image"], fetch(&mut host, &result)?);
    host.same(size, [&image["image_width"], &image["image_height"]])?;
    let expected = 32 * across / width.max(1);
    host.that(
        number(&image["image_width"]).abs_diff(expected) <= 1,
        format!("{expected} wide"),
        image,
    )?;
    for wrong in [[8, 0, 8, 8], [0, 9, 8, 8], [0, 0, width + 1, 8]] {
        host.fails("computer.zoom", region(&seen, wrong), "invalid_params")?;
    }
    Ok(())
}

fn a_point_lies_in_the_picture(lab: &Lab) -> Check {
    let (mut host, _turn) = acting(lab)?;
    let seen = observe(&mut host)?;
    let [width, height] = ["width", "height"].map(|side| number(&seen[side]).max(1));
    host.gives("computer.move", at(&seen, width - 1, height - 1), executed())?;
    host.refuses("computer.move", at(&seen, width, 0), unposted("invalid_params"))?;
    let click = with(at(&seen, 0, height), json!({ "button": "left" }));
    host.refuses("computer.click", click, unposted("invalid_params"))?;
    let unknown = at(&json!({ "observation_id": "absent" }), 0, 0);
    host.refuses("computer.move", unknown, unposted("conflict")).map(drop)
}

fn an_action_is_replayed(lab: &Lab) -> Check {
    let (mut host, _turn) = acting(lab)?;
    let params = named("once", at(&observe(&mut host)?, 1, 1));
    let first = host.gives("computer.move", params.clone(), executed())?;
    let second = host.ok("computer.move", params)?;
    host.same(second, first)
}

fn a_drag_that_runs_out_of_time_lets_go(lab: &Lab) -> Check {
    let (mut host, _turn) = acting(lab)?;
    let (id, point) = (observe(&mut host)?["observation_id"].take(), json!({ "x": 1, "y": 1 }));
    let drag = json!({ "observation_id": id, "start": point, "end": point, "button": "left", "duration_ms": 3000 });
    let partial = json!({ "effect": "partial", "receipt": { "outcome": "timed_out" } });
    host.gives("computer.drag", within(1500, drag.clone()), with(executed(), partial))?;
    // It would be refused if the button were still down.
    host.gives("computer.drag", with(drag, json!({ "duration_ms": 100 })), executed()).map(drop)
}

fn a_scroll_is_bounded_and_has_a_listed_unit(lab: &Lab) -> Check {
    let (mut host, _turn) = acting(lab)?;
    let (seen, all) = (observe(&mut host)?, host.ok("computer.describe", json!({}))?);
    let scroll = |unit, delta| {
        with(at(&seen, 1, 1), json!({ "unit": unit, "delta_x": 0, "delta_y": delta }))
    };
    for unit in ["steps", "pixels"] {
        match items(&all["scroll_units"]).contains(&json!(unit)) {
            true => host.gives("computer.scroll", scroll(unit, -1), executed())?,
            false => host.refuses("computer.scroll", scroll(unit, -1), unposted("unsupported"))?,
        };
    }
    host.refuses("computer.scroll", scroll("steps", -101), unposted("invalid_params")).map(drop)
}

fn keys_have_exact_names(lab: &Lab) -> Check {
    let (mut host, _turn) = acting(lab)?;
    for keys in [&["A"][..], &["ctrl"], &["shift", "insert"], &[], &["shift"; 9]] {
        host.refuses("computer.press_keys", json!({ "keys": keys }), unposted("invalid_params"))?;
    }
    host.gives("computer.press_keys", json!({ "keys": ["shift", "control"] }), executed()).map(drop)
}

fn typed_text_is_bounded(lab: &Lab) -> Check {
    let (mut host, _turn) = acting(lab)?;
    for text in [String::new(), "é".repeat(8193)] {
        host.refuses("computer.type_text", json!({ "text": text }), unposted("invalid_params"))?;
    }
    host.gives("computer.type_text", json!({ "text": " " }), executed()).map(drop)
}

fn the_clipboard_is_shared_and_never_cut(lab: &Lab) -> Check {
    let (mut host, _turn) = acting(lab)?;
    let written = json!({ "effect": "executed", "cleanup_complete": true });
    host.gives("computer.write_clipboard", json!({ "text": "żółw\r\nline" }), written)?;
    for text in ["a\0b".into(), "x".repeat(16_385)] {
        host.refuses(
            "computer.write_clipboard",
            json!({ "text": text }),
            unposted("invalid_params"),
        )?;
    }
    host.open_session()?;
    let read = json!({ "status": "text", "text": "żółw\nline" });
    host.gives("computer.read_clipboard", json!({}), read)?;
    host.fails("computer.read_clipboard", json!({ "max_bytes": 4 }), "quota_exceeded").map(drop)
}
