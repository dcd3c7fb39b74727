//! The keys of the routes file. They are the flags' names, and the flags' own definitions read their values.

use std::collections::BTreeMap;
use std::error::Error as _;

use clap::{Args, Command, FromArgMatches};

use crate::app::cli::{Cli, ProcessSettings, TO_KAFKA, lenient};
use crate::core::{Error, Result};

/// Settings as text, by their keys.
pub(in crate::app) type Values = BTreeMap<String, String>;

pub(super) struct Keys {
    /// It reads no variable, and requires nothing.
    all: Command,
    required: Vec<String>,
    of_process: Command,
}

impl Keys {
    pub(super) fn new() -> Self {
        let all = Cli::augment_args(Command::new("").no_binary_name(true)).mut_args(lenient);
        let required = all.get_arguments().filter(|it| it.is_required_set());
        Self {
            required: required.filter_map(|it| Some(it.get_long()?.to_owned())).collect(),
            all: all.mut_args(|it| it.env(None).required(false)),
            of_process: ProcessSettings::augment_args(Command::new("")),
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.all.get_arguments().filter_map(clap::Arg::get_long)
    }

    pub(super) fn is_of_process(&self, key: &str) -> bool {
        self.of_process.get_arguments().any(|it| it.get_long() == Some(key))
    }

    pub(super) fn is_only_to_kafka(&self, key: &str) -> bool {
        self.all
            .get_arguments()
            .any(|it| it.get_long() == Some(key) && it.get_help_heading() == Some(TO_KAFKA))
    }

    pub(super) fn parse<T: FromArgMatches>(&self, values: &Values) -> Result<T> {
        let flags = values.iter().map(|(key, value)| format!("--{key}={value}"));
        let parsed =
            self.all.clone().try_get_matches_from(flags).and_then(|it| T::from_arg_matches(&it));
        parsed.map_err(|error| {
            Error::usage(error.source().map_or(error.kind().to_string(), ToString::to_string))
        })
    }

    pub(super) fn check(&self, key: &str, value: &str) -> Result<()> {
        self.parse::<ProcessSettings>(&[(key.to_owned(), value.to_owned())].into()).map(drop)
    }

    pub(super) fn parse_route(&self, values: &Values) -> Result<Cli> {
        match self.required.iter().find(|key| !values.contains_key(*key)) {
            Some(key) => Err(Error::usage(format!("{key} is required"))
                .remedy("give it to the route, or at the top level")),
            None => self.parse(values),
        }
    }
}
