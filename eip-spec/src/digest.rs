//! What tells one request from another.

use serde::Serialize;

use crate::params::Joined;
use crate::{Call, PROTOCOL_VERSION, Sha256Digest};

/// Identifies what a request asks for, whatever its operation id, timeout and spelling.
pub fn request_digest<P: Call>(params: &P) -> Sha256Digest {
    #[derive(Serialize)]
    struct Emptied {}

    let prefix = format!("{PROTOCOL_VERSION}\0{}\0", P::METHOD);
    Sha256Digest::of_json(&prefix, serde_json::json!(Joined { context: Some(&Emptied {}), params }))
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;
    use crate::params::split;
    use crate::types::FileWriteText;

    #[test]
    fn the_digest_covers_the_canonical_form() {
        let spelled = r#"{ "text": "\u00fc\u001b\n\/", "executable": null, "mode": "upsert",
            "path": {"path": "/n"}, "context": {"operation_id": "7", "timeout_ms": 9} }"#;
        let canonical = "0.3\0file.write_text\0\
            {\"context\":{},\"mode\":\"upsert\",\"path\":{\"path\":\"/n\"},\"text\":\"ü\\u001b\\n/\"}";
        let (_, params) = split::<FileWriteText>(spelled).unwrap();
        assert_eq!(request_digest(&params), Sha256Digest(Sha256::digest(canonical).into()));
    }
}
