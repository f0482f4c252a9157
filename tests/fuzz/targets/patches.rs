//! No patch panics, or adds more than it holds.

#![no_main]

#[path = "../../../envd/src/methods/files/diff.rs"]
mod diff;
#[expect(dead_code, reason = "a patch needs only a part of it")]
#[path = "../../../envd/src/methods/files/text.rs"]
mod text;

mod base {
    pub(crate) type Outcome<T> = Result<T, eip_spec::Error>;

    pub(crate) fn size(count: u64) -> usize {
        count.try_into().unwrap_or(usize::MAX)
    }
}

/// The call that `text` watches for a deadline.
mod methods {
    pub(crate) struct Op;

    impl Op {
        pub(crate) fn check(&self) -> crate::base::Outcome<()> {
            Ok(())
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (&str, &str)| {
    let (old, patch) = input;
    for patch in [patch, &format!("@@ -1{patch}")] {
        let mut new = Vec::new();
        if let Ok(diff) = diff::Diff::parse(patch)
            && diff.apply(old.as_bytes(), &mut new).is_ok()
        {
            assert!(diff.hunk_count() > 0 && new.len() <= old.len() + patch.len());
        }
    }
});
