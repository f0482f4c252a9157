//! The catalog, the errors, and a provider from outside the crate.

use eip_providers::client::{Device, Endpoint};
use eip_providers::*;
use serde_json::{Value, json};

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Direct] => a_host_can_add_a_provider, a_catalog_has_no_fallback, the_safe_form_hides_the_details);
}

struct Outsider(&'static str);

impl Provider for Outsider {
    fn keys(&self) -> Vec<&str> {
        vec![self.0]
    }

    fn schema(&self) -> Value {
        json!({ "type": "object" })
    }

    fn validate(&self, _: &Spec) -> Result<()> {
        Ok(())
    }

    fn place(&self, _: &Spec, _: Options) -> Result<Box<dyn Place>> {
        Ok(Box::new(Self(self.0)))
    }
}

#[async_trait]
impl Place for Outsider {
    async fn connect(&self) -> Result<Connection> {
        let mut daemon = std::process::Command::new(program("envd"));
        daemon.arg("stdio");
        Ok(Connection::new(Device::connect(Endpoint::stdio(daemon)).await?.open_session().await?))
    }
}

async fn a_host_can_add_a_provider(rig: &mut Rig) {
    let catalog = Catalog::default().with(Outsider("acme.box")).unwrap();
    let entered = catalog
        .environment(&Spec::new("acme.box", json!({})).unwrap(), rig.options.clone())
        .unwrap()
        .enter()
        .await
        .unwrap();
    assert_eq!(sh(entered.session(), "echo hi").await, "hi\n");
    entered.close().await.unwrap();
    for (key, code) in [
        ("acme.box", "duplicate"),
        ("docker", "key_invalid"),
        ("a13n.mine", "key_invalid"),
        ("Acme.Box", "key_invalid"),
    ] {
        assert_eq!(
            catalog.with(Outsider(key)).unwrap_err().code(),
            format!("provider_catalog_{code}")
        );
    }
}

async fn a_catalog_has_no_fallback(rig: &mut Rig) {
    let only_docker = Catalog::builtin().only(&["docker"]).unwrap();
    assert_eq!(only_docker.validate(&rig.spec()).unwrap_err().code(), "provider_catalog_missing");
    for provider in Catalog::builtin().providers() {
        let schema = provider.schema();
        assert!(
            schema["additionalProperties"] == false || schema["anyOf"].is_array(),
            "{:?}",
            provider.keys()
        );
    }
    rig.options.state.set(Some(State::new("docker", json!({})).unwrap())).unwrap();
    assert_eq!(rig.refusal().await.code(), "provider_state_invalid");
}

async fn the_safe_form_hides_the_details(rig: &mut Rig) {
    rig.configuration["root"]["path"] = json!(rig.path("private-name"));
    let error = rig.refusal().await;
    let safe = error.safe();
    assert!(
        error.to_string().contains("private-name") && !safe.to_string().contains("private-name")
    );
    assert_eq!(
        [
            &safe["code"],
            &safe["category"],
            &safe["certainty"],
            &safe["recovery_hint"],
            &safe["context"]["action"]
        ],
        ["provider_target_missing", "missing", "known", "fix_input", "enter"]
    );
}
