//! The flags that the table of settings gives.

use std::collections::BTreeMap;

use clap::builder::{BoolishValueParser, StringValueParser, TypedValueParser};
use clap::{Arg, ArgMatches, Command, value_parser};
use serde_json::Value;

use crate::config::{Form, ROWS};

/// What was given, by the name of each setting's variable.
#[derive(Debug)]
pub(super) struct Flags(pub(super) BTreeMap<&'static str, Value>);

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(ROWS.iter().filter_map(|row| {
            let (id, form) = row.variable?;
            let help = match row.default {
                "" => row.about.into(),
                default => format!("{} [default: {default}]", row.about),
            };
            let arg = Arg::new(id).long(row.flag()?).help(help).global(true);
            let text = StringValueParser::new().map(Value::from);
            Some(match form {
                Form::Bool => {
                    arg.value_name("BOOL").value_parser(BoolishValueParser::new().map(Value::from))
                }
                Form::Number => {
                    arg.value_name("NUMBER").value_parser(value_parser!(u64).map(Value::from))
                }
                Form::Path => arg.value_name("FILE").value_parser(text),
                Form::Text => arg.value_name("TEXT").value_parser(text),
            })
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(given: &ArgMatches) -> Result<Self, clap::Error> {
        let ids = ROWS.iter().filter(|row| row.is_flag).filter_map(|row| row.variable);
        Ok(Self(
            ids.filter_map(|(id, _)| Some((id, given.get_one::<Value>(id)?.clone()))).collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, given: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(given)?.0);
        Ok(())
    }
}
