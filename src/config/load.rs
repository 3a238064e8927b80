//! Builds a configuration from a file and overrides. An error names the line and the key at fault.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::{Spanned, Value};

use super::keys::KEYS;
use super::settings::Config;
use super::{checks, text};

/// Reads the file, if any, and then each `KEY=VALUE`. The error is ready to be shown.
pub fn load(file: Option<&Path>, overrides: &[String]) -> Result<Config, String> {
    let Loader { mut config, locations } = Loader::new(file, overrides)?;
    checks::check(&mut config).map_err(|(key, problem)| match locations.get(key) {
        Some(location) => format!("{location}: {key}: {problem}"),
        None => format!("{key}: {problem}"),
    })?;
    Ok(config)
}

/// The `tokens_file` of a configuration, which need not fit this host.
pub fn tokens_file(file: Option<&Path>, overrides: &[String]) -> Result<Option<PathBuf>, String> {
    Ok(Loader::new(file, overrides)?.config.tokens_file)
}

#[derive(Default)]
struct Loader {
    config: Config,
    /// Where each key was set: a line of the file, or `--set`.
    locations: BTreeMap<&'static str, String>,
}

impl Loader {
    fn new(file: Option<&Path>, overrides: &[String]) -> Result<Self, String> {
        let mut loader = Self::default();
        if let Some(file) = file {
            loader.read(&text::read(file)?, &file.display().to_string())?;
        }
        overrides.iter().try_for_each(|pair| loader.set_override(pair))?;
        Ok(loader)
    }

    fn set_override(&mut self, pair: &str) -> Result<(), String> {
        let (key, text) =
            pair.split_once('=').ok_or("--set takes KEY=VALUE, such as --set data_dir=/srv/mq")?;
        let (key, location) = (key.trim(), "--set".to_owned());
        // A shell removes quotes, so a value that does not work as TOML is tried as a string.
        let as_toml = text.trim().parse().map(|value| self.set(key, &value, location.clone()));
        if matches!(as_toml, Ok(Ok(()))) {
            return Ok(());
        }
        let as_text = self.set(key, &Value::from(text), location);
        as_text.map_err(|error| as_toml.ok().and_then(Result::err).unwrap_or(error))
    }

    fn read(&mut self, source: &str, name: &str) -> Result<(), String> {
        let at = |offset| format!("{name}, line {}", text::line_of(source, offset));
        let table: BTreeMap<Spanned<String>, Value> = toml::from_str(source).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = source.lines().nth(text::line_of(source, offset) - 1).unwrap_or_default();
            // Only a key is shown: the rest of the line could be a secret.
            let key = line.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next();
            let key = key.filter(|key| KEYS.iter().any(|(known, _)| known == key));
            let key = key.map_or(String::new(), |key| format!(" {key}:"));
            let hint = match line {
                _ if line.contains(['“', '”', '‘', '’']) => "use straight quotes",
                _ if line.contains('\u{a0}') => "replace the no-break space with a plain one",
                _ => "write each key once, as key = value, with text and sizes in quotes",
            };
            format!("{}:{key} {}; {hint}", at(offset), error.message().trim())
        })?;
        let mut entries: Vec<_> = table.into_iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        entries
            .iter()
            .try_for_each(|(key, value)| self.set(key.get_ref(), value, at(key.span().start)))
    }

    fn set(&mut self, key: &str, value: &Value, location: String) -> Result<(), String> {
        let Some(&(key, set)) = KEYS.iter().find(|(known, _)| *known == key) else {
            let likeness = |known: &&str| strsim::jaro_winkler(known, &key.to_lowercase());
            let known = KEYS.iter().map(|(known, _)| *known);
            let nearest =
                known.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
            let sections = if value.is_table() { ", and there are no [sections]" } else { "" };
            let hint = format!("the nearest valid key is {nearest}{sections}");
            return Err(format!("{location}: unknown key {key:?}; {hint}"));
        };
        set(&mut self.config, value)
            .map_err(|expected| format!("{location}: {key}: {expected}"))?;
        self.locations.insert(key, location);
        Ok(())
    }
}
