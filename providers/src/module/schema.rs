//! A module's JSON Schemas, and their refusals in words that quote no value.

use boon::{Compiler, ErrorKind, SchemaIndex, Schemas, SchemeUrlLoader, ValidationError};
use serde_json::Value;

const URL: &str = "urn:eip:module";

pub(super) struct Schema {
    all: Schemas,
    own: SchemaIndex,
}

impl Schema {
    pub(super) fn compile(schema: &Value) -> Result<Self, String> {
        let mut compiler = Compiler::new();
        // With no scheme, a `$ref` can read no file.
        compiler.use_loader(Box::new(SchemeUrlLoader::new()));
        let mut all = Schemas::new();
        let on_one_line = |cause: boon::CompileError| {
            format!("{cause:#}").split_whitespace().collect::<Vec<_>>().join(" ")
        };
        compiler.add_resource(URL, schema.clone()).map_err(on_one_line)?;
        let own = compiler.compile(URL, &mut all).map_err(on_one_line)?;
        Ok(Self { all, own })
    }

    /// A schema may spell "no secrets" as null, as Cyrnel's do.
    pub(super) fn check_secrets(&self, secrets: &Value) -> Result<(), String> {
        let are_none = secrets.as_object().is_some_and(|all| all.is_empty());
        if are_none && self.check("", &Value::Null).is_ok() {
            return Ok(());
        }
        self.check("secrets", secrets)
    }

    /// `root` names `value` in the refusal.
    pub(super) fn check(&self, root: &str, value: &Value) -> Result<(), String> {
        self.all.validate(value, self.own).map_err(|fault| {
            let fault = innermost(&fault);
            let field = fault.instance_location.to_string().replace('/', ".");
            format!("`{root}{field}`: {}", in_words(&fault.kind))
        })
    }
}

fn innermost<'a, 's, 'v>(fault: &'a ValidationError<'s, 'v>) -> &'a ValidationError<'s, 'v> {
    match (&fault.kind, fault.causes.first()) {
        // No one branch of these is the one that was meant.
        (ErrorKind::AnyOf | ErrorKind::OneOf(_), _) | (_, None) => fault,
        (_, Some(cause)) => innermost(cause),
    }
}

fn in_words(kind: &ErrorKind) -> String {
    match kind {
        ErrorKind::AdditionalProperties { .. }
        | ErrorKind::Const { .. }
        | ErrorKind::Enum { .. }
        | ErrorKind::MaxItems { .. }
        | ErrorKind::MinItems { .. }
        | ErrorKind::Required { .. }
        | ErrorKind::Type { .. } => kind.to_string(),
        ErrorKind::Maximum { want, .. } => format!("must be at most {want}"),
        ErrorKind::Minimum { want, .. } => format!("must be at least {want}"),
        ErrorKind::MaxLength { want, .. } => format!("must have at most {want} characters"),
        ErrorKind::MinLength { want, .. } => format!("must have at least {want} characters"),
        ErrorKind::Pattern { want, .. } => format!("must match {want:?}"),
        _ => match kind.keyword_path() {
            Some(path) => format!("does not meet the schema's `{}`", path.keyword),
            None => "the schema does not allow it".into(),
        },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refusal_names_the_field_and_the_rule_and_never_the_value() {
        let rules = json!({ "key": { "pattern": "^k" }, "size": { "multipleOf": 2 }, "mode": { "enum": ["a"] } });
        let schema = Schema::compile(&json!({ "properties": rules })).unwrap();
        for (value, refusal) in [
            (json!({ "key": "secret" }), r#"`it.key`: must match "^k""#),
            (json!({ "size": 777 }), "`it.size`: does not meet the schema's `multipleOf`"),
            (json!({ "mode": "secret" }), "`it.mode`: value must be 'a'"),
        ] {
            assert_eq!(schema.check("it", &value).unwrap_err(), refusal);
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "{}").unwrap();
        assert!(
            Schema::compile(&json!({ "$ref": format!("file://{}", file.path().display()) }))
                .is_err()
        );
    }
}
