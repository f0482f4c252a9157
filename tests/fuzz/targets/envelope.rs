//! What is taken for a request is JSON, and whatever is refused can be answered.

#![no_main]

use eip_spec::envelope::{self, Reply, Request};
use eip_spec::types::{FileSearch, ShellExec};

libfuzzer_sys::fuzz_target!(|text: &str| {
    _ = Reply::parse(text);
    let as_params = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"m","params":{{{text}}}}}"#);
    for text in [text, &as_params] {
        match Request::parse(text) {
            Ok(request) => {
                serde_json::from_str::<&serde_json::value::RawValue>(text).unwrap();
                _ = (request.params::<ShellExec>(), request.params::<FileSearch>());
            }
            Err(refusal) => {
                Reply::parse(&envelope::reply(refusal.id.as_ref(), None, Err(&refusal.error)))
                    .unwrap();
            }
        }
    }
});
