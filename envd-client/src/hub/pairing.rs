//! Daemons that ask to be admitted with a token of their own making.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use eip_spec::{Sha256Digest, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

const LIFETIME: Duration = Duration::from_secs(600);
/// Anyone may ask.
const MAX_WAITING: usize = 128;

/// The body of a request to pair.
#[derive(Clone, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub(super) struct Applicant {
    pub(super) device_id: String,
    pub(super) name: String,
}

#[derive(Clone)]
pub(super) struct Pairing {
    pub(super) applicant: Applicant,
    pub(super) token: Sha256Digest,
    began: Instant,
}

/// By code. A daemon asks again every second, so a restart loses none of these for long.
#[derive(Default)]
pub(super) struct Pairings(HashMap<String, Pairing>);

#[derive(Debug, PartialEq)]
pub(super) enum Refusal {
    Full,
    /// An operator must be able to tell from a code what they approve.
    Clash,
}

impl Applicant {
    pub(super) fn is_valid(&self) -> bool {
        let Self { device_id, name } = self;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        (1..=128).contains(&device_id.len())
            && device_id.bytes().all(is_plain)
            && (1..=128).contains(&name.chars().count())
            && name.trim() == name
            && !name.contains(char::is_control)
    }
}

impl Pairings {
    /// Gives the challenge.
    pub(super) fn ask(
        &mut self,
        applicant: Applicant,
        token: Sha256Digest,
    ) -> Result<Value, Refusal> {
        let hex = token.to_string();
        let code = hex[24..32].to_uppercase();
        if self.count() >= MAX_WAITING && !self.0.contains_key(&code) {
            return Err(Refusal::Full);
        }
        let first = || Pairing { applicant: applicant.clone(), token, began: Instant::now() };
        let pairing = self.0.entry(code.clone()).or_insert_with(first);
        if (&pairing.applicant, pairing.token) != (&applicant, token) {
            return Err(Refusal::Clash);
        }
        let expiry = SystemTime::now() + LIFETIME.saturating_sub(pairing.began.elapsed());
        Ok(json!({
            "device_id": applicant.device_id,
            "name": applicant.name,
            "pairing_id": format!("pair-{}", &hex[..24]),
            "verification_code": format!("{}-{}", &code[..4], &code[4..]),
            "expires_at": Timestamp::from(expiry),
        }))
    }

    /// Takes a code in either case, with or without its dash.
    pub(super) fn find(&mut self, code: &str) -> Option<Pairing> {
        self.count();
        self.0.get(&code.trim().replace('-', "").to_uppercase()).cloned()
    }

    pub(super) fn remove(&mut self, token: &Sha256Digest) {
        self.0.retain(|_, pairing| pairing.token != *token);
    }

    /// Also forgets those that have expired.
    pub(super) fn count(&mut self) -> usize {
        self.0.retain(|_, pairing| pairing.began.elapsed() < LIFETIME);
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(pairings: &mut Pairings, name: &str, token: [u8; 32]) -> Result<String, Refusal> {
        let applicant = Applicant { device_id: "id".into(), name: name.into() };
        let challenge = pairings.ask(applicant, Sha256Digest(token))?;
        Ok(challenge["verification_code"].as_str().unwrap().into())
    }

    #[tokio::test(start_paused = true)]
    async fn a_code_names_one_request_and_few_wait_for_a_while() {
        let mut pairings = Pairings::default();
        let codes: Vec<_> = (0..128).map(|n| ask(&mut pairings, "a", [n; 32]).unwrap()).collect();
        assert_eq!(ask(&mut pairings, "a", [200; 32]), Err(Refusal::Full));
        assert_eq!(ask(&mut pairings, "a", [10; 32]).unwrap(), "0A0A-0A0A");
        let mut same_code = [10; 32];
        same_code[0] = 0;
        assert_eq!(ask(&mut pairings, "a", same_code), Err(Refusal::Clash));
        assert_eq!(ask(&mut pairings, "b", [10; 32]), Err(Refusal::Clash));
        assert_eq!(pairings.find("0a0a0a0a").unwrap().token, Sha256Digest([10; 32]));
        tokio::time::advance(LIFETIME).await;
        assert!(codes.iter().all(|code| pairings.find(code).is_none()));
    }
}
