//! No SEARCH/REPLACE block or diff panics, and any file's bytes survive being taken as text.

#![no_main]
#![expect(dead_code, reason = "a patch needs only a part of these modules")]

#[path = "../../../envd-client/src/tools/edits.rs"]
mod edits;
#[path = "../../../envd-client/src/tools/folded.rs"]
mod folded;
#[path = "../../../envd-client/src/tools/near.rs"]
mod near;
#[path = "../../../envd-client/src/tools/text.rs"]
mod text;
#[path = "../../../envd-client/src/tools/unified.rs"]
mod unified;

libfuzzer_sys::fuzz_target!(|input: (&[u8], &str, Vec<&str>)| {
    let (bytes, raw, halves) = input;
    let old = text::Text::decode(bytes);
    assert!(!old.is_exact || old.encode(&old.content) == bytes);
    let block = format!("<<<<<<< SEARCH\n{}\n>>>>>>> REPLACE", halves.join("\n=======\n"));
    for blocks in [raw, &block, &format!("@@\n{raw}")] {
        if let Ok(edits) = edits::parse(blocks)
            && let Ok(new) = edits::apply(&old.content, &edits)
        {
            assert!(new != old.content && new.len() <= old.content.len() + 2 * blocks.len());
        }
    }
});
