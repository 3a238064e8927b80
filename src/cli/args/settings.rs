//! The flags of `topics configure` that come from the table of a topic's settings.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use mortarmq_shards::catalog::settings::{self, Unit};
use serde_json::{Value, json};

use crate::cli::units::{self, Setting};

/// The settings that were given, by their names in JSON.
pub struct TopicSettings(pub Vec<(&'static str, Value)>);

type Parse = fn(&str) -> Result<Setting, String>;

fn flag(setting: &settings::Setting) -> Arg {
    let flag = Arg::new(setting.flag).long(setting.flag).help(setting.help);
    let (value_name, parse): (_, Parse) = match setting.unit {
        Unit::Milliseconds => ("DURATION", units::duration_setting),
        Unit::Bytes => ("SIZE", units::size_setting),
        Unit::Count => ("N", units::number_setting),
        Unit::Words(words) => {
            let parser = PossibleValuesParser::new(words).map(|word| json!(word.to_lowercase()));
            return flag.value_name("WORD").ignore_case(true).value_parser(parser);
        }
    };
    flag.value_name(value_name).value_parser(parse.map(|Setting(number)| json!(number)))
}

impl Args for TopicSettings {
    fn augment_args(command: Command) -> Command {
        command.args(settings::ALL.iter().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TopicSettings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |setting: &settings::Setting| {
            Some((setting.name, matches.get_one::<Value>(setting.flag)?.clone()))
        };
        Ok(Self(settings::ALL.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}
