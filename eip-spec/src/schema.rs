//! Keeps the generated files of `spec/` equal to the types.

use std::fmt::Write as _;

use eip_testing::ensure_fresh;
use schemars::SchemaGenerator;
use serde_json::{Map, json};

use crate::types::Context;
use crate::{Class, Error, Method, PROTOCOL_VERSION, WhenFull};

fn lower(word: impl std::fmt::Debug) -> String {
    format!("{word:?}").to_lowercase()
}

#[test]
fn the_json_schema_is_fresh() {
    let mut generator = SchemaGenerator::default();
    let mut methods = Map::new();
    for &method in Method::ALL {
        let [params, result] = method.schemas(&mut generator);
        let mut params = params.to_value();
        if method.class() != Class::Exempt {
            params["properties"]["context"] = generator.subschema_for::<Context>().into();
            params["required"].as_array_mut().unwrap().push("context".into());
        }
        let (scope, class) = (lower(method.scope()), lower(method.class()));
        let row = json!({ "scope": scope, "class": class, "params": params, "result": result });
        methods.insert(method.name().into(), row);
    }
    let mut schema = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": format!("EIP {PROTOCOL_VERSION}"),
        "error": generator.subschema_for::<Error>(),
        "methods": methods,
        "$defs": generator.take_definitions(true),
    });
    schema.sort_all_objects();
    ensure_fresh("eip-spec/spec/schema.json", &format!("{schema:#}\n"));
}

#[test]
fn the_method_list_is_fresh() {
    let mut page = String::from(
        "# Methods\n\nGenerated from the method table. [schema.json](schema.json) has every field.\n\
         A method marked † has reserved capacity.\n\n\
         *Repeat* says what sending a call again does, after its reply was lost: it is `harmless`; it is\n\
         `replayed` from the ledger; it `opens` a second thing, and the first expires (SES-13); or it is `unsafe`.\n\n\
         | Method | Scope | Class | Repeat | Purpose |\n|---|---|---|---|---|\n",
    );
    for &method in Method::ALL {
        let [params, _] = method.schemas(&mut SchemaGenerator::default());
        let purpose = params.get("description").and_then(|text| text.as_str()).unwrap();
        let mark = if method.when_full() == WhenFull::Passes { " †" } else { "" };
        let (scope, class) = (method.scope(), lower(method.class()));
        let repeat = lower(method.repeat());
        assert_eq!(class == "replayed", repeat == "replayed", "{method}");
        writeln!(page, "| `{method}`{mark} | {scope:?} | {class} | {repeat} | {purpose} |")
            .unwrap();
    }
    ensure_fresh("eip-spec/spec/methods.md", &page);
    assert_eq!(Method::ALL.iter().filter(|method| !method.is_extension()).count(), 54);
}
