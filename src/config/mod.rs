//! The configuration: its keys and defaults, and where each value came from.

mod checks;
#[cfg(test)]
mod tests;
pub mod text;
pub mod value;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use mortarmq::protocol::MAX_PARTITIONS;
use mortarmq_shards::model::{MAX_SHARDS, Policy};
use toml::{Spanned, Value};
use tracing::level_filters::LevelFilter;

pub use self::checks::allowed_cpus;
use self::value::{
    Parsed, PeerEntry, address, address_or_off, flag, list, number, path, size, string, word,
};

/// A hundred years: as good as for ever, and safe to add to a time.
pub const DURATION_MAX_MS: u64 = 100 * 365 * 86_400_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

/// It has no `Debug`, so that its secret cannot reach a log.
#[derive(Clone, PartialEq)]
pub struct Config {
    pub node_id: u64,
    pub peers: Vec<PeerEntry>,
    pub peer_secret: Option<String>,
    pub peer_secret_file: Option<PathBuf>,
    pub data_dir: PathBuf,
    pub listen_client: SocketAddr,
    pub listen_peer: Option<SocketAddr>,
    pub listen_admin: SocketAddr,
    pub listen_health: Option<SocketAddr>,
    pub listen_ws: Option<SocketAddr>,
    pub ws_origins: Vec<String>,
    pub allow_anonymous: bool,
    pub tokens_file: Option<PathBuf>,
    pub tls_cert_file: Option<PathBuf>,
    pub tls_key_file: Option<PathBuf>,
    pub tls_ca_file: Option<PathBuf>,
    pub cores: Option<Vec<usize>>,
    pub admin_core: Option<usize>,
    pub shards: Option<u16>,
    pub segment_max_bytes: u64,
    pub policy: Policy,
    pub credit_initial_count: u16,
    pub poll_max_wait_ms: u64,
    pub max_connections: usize,
    pub metrics_enabled: bool,
    pub log_level: LevelFilter,
    pub log_format: LogFormat,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            node_id: 1,
            peers: Vec::new(),
            peer_secret: None,
            peer_secret_file: None,
            data_dir: "./data".into(),
            listen_client: ([127, 0, 0, 1], 7188).into(),
            listen_peer: None,
            listen_admin: ([127, 0, 0, 1], 7190).into(),
            listen_health: None,
            listen_ws: None,
            ws_origins: Vec::new(),
            allow_anonymous: false,
            tokens_file: None,
            tls_cert_file: None,
            tls_key_file: None,
            tls_ca_file: None,
            cores: None,
            admin_core: None,
            shards: None,
            segment_max_bytes: 64 << 20,
            policy: Policy::default(),
            credit_initial_count: 256,
            poll_max_wait_ms: 5000,
            max_connections: 10_000,
            metrics_enabled: true,
            log_level: LevelFilter::INFO,
            log_format: LogFormat::Text,
        }
    }
}

macro_rules! keys {
    ($value:ident; $($($field:ident).+ as $key:literal = $parsed:expr,)+) => {
        const KEYS: &[(&str, fn(&mut Config, &Value) -> Parsed<()>)] = &[$(
            ($key, |config, $value| {
                config.$($field).+ = $parsed;
                Ok(())
            }),
        )+];
    };
}

const LEVELS: [(&str, LevelFilter); 6] = [
    ("error", LevelFilter::ERROR),
    ("warn", LevelFilter::WARN),
    ("warning", LevelFilter::WARN),
    ("info", LevelFilter::INFO),
    ("debug", LevelFilter::DEBUG),
    ("trace", LevelFilter::TRACE),
];

keys! { v;
    node_id as "node_id" = number(v, 1..=i64::MAX as u64)?,
    peers as "peers" = value::peers(v)?,
    peer_secret as "peer_secret" = Some(string(v)?.to_owned()),
    peer_secret_file as "peer_secret_file" = Some(path(v)?),
    data_dir as "data_dir" = path(v)?,
    listen_client as "listen_client" = address(v)?,
    listen_peer as "listen_peer" = Some(address(v)?),
    listen_admin as "listen_admin" = address(v)?,
    listen_health as "listen_health" = address_or_off(v)?,
    listen_ws as "listen_ws" = address_or_off(v)?,
    ws_origins as "ws_origins" = list(v, origin)?,
    allow_anonymous as "allow_anonymous" = flag(v)?,
    tokens_file as "tokens_file" = Some(path(v)?),
    tls_cert_file as "tls_cert_file" = Some(path(v)?),
    tls_key_file as "tls_key_file" = Some(path(v)?),
    tls_ca_file as "tls_ca_file" = Some(path(v)?),
    cores as "cores" = Some(list(v, |cpu| number(cpu, 0..=1023))?),
    admin_core as "admin_core" = Some(number(v, 0..=1023)?),
    shards as "shards" = Some(number(v, 1..=MAX_SHARDS.into())?),
    segment_max_bytes as "segment_max_bytes" = size(v, 1 << 20..=2 << 30)?,
    policy.retention_ms as "retention_ms" = number(v, 0..=DURATION_MAX_MS)?,
    policy.dedup_retention_ms as "dedup_retention_ms" = number(v, 1..=DURATION_MAX_MS)?,
    policy.disk_max_bytes as "disk_max_bytes" = Some(size(v, 4 << 20..=u64::MAX)?),
    policy.memory_max_bytes as "memory_max_bytes" = size(v, 64 << 20..=u64::MAX)?,
    policy.partition_default_count as "partition_default_count" = number(v, 1..=MAX_PARTITIONS.into())?,
    policy.delivery_lease_ms as "delivery_lease_ms" = number(v, 1..=DURATION_MAX_MS)?,
    policy.delivery_max_attempts as "delivery_max_attempts" = number(v, 1..=65_535)?,
    policy.delivery_backoff_ms as "delivery_backoff_ms" = number(v, 0..=DURATION_MAX_MS)?,
    credit_initial_count as "credit_initial_count" = number(v, 1..=65_535)?,
    poll_max_wait_ms as "poll_max_wait_ms" = number(v, 0..=65_535)?,
    max_connections as "max_connections" = number(v, 1..=1_000_000)?,
    metrics_enabled as "metrics_enabled" = flag(v)?,
    policy.e2e_latency_enabled as "e2e_latency_enabled" = flag(v)?,
    log_level as "log_level" = word(v, &LEVELS)?,
    log_format as "log_format" = word(v, &[("text", LogFormat::Text), ("json", LogFormat::Json)])?,
}

fn origin(value: &Value) -> Parsed<String> {
    let expected = "expected origins such as \"https://app.example.com\", with no path or wildcard";
    value::origin(string(value)?).ok_or_else(|| expected.to_owned())
}

/// Where each key was set.
type Places = BTreeMap<&'static str, String>;

impl Config {
    /// Reads the file, if any, and then each `KEY=VALUE`. The error is ready to be shown.
    pub fn load(file: Option<&Path>, overrides: &[String]) -> Result<Self, String> {
        let (mut config, mut places) = (Self::default(), Places::new());
        if let Some(file) = file {
            config.read(&text::read(file)?, &file.display().to_string(), &mut places)?;
        }
        for pair in overrides {
            let (key, text) = pair
                .split_once('=')
                .ok_or("--set takes KEY=VALUE, such as --set data_dir=/srv/mq")?;
            let (key, place) = (key.trim(), "--set".to_owned());
            // Quotes are optional here, since a shell would eat them.
            let as_toml = text
                .trim()
                .parse()
                .map(|value| config.set(key, &value, place.clone(), &mut places));
            if !matches!(as_toml, Ok(Ok(()))) {
                let as_text = config.set(key, &Value::from(text), place, &mut places);
                as_text.map_err(|error| as_toml.ok().and_then(Result::err).unwrap_or(error))?;
            }
        }
        config.check().map_err(|(key, problem)| match places.get(key) {
            Some(place) => format!("{place}: {key}: {problem}"),
            None => format!("{key}: {problem}"),
        })?;
        Ok(config)
    }

    fn read(&mut self, source: &str, name: &str, places: &mut Places) -> Result<(), String> {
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
        entries.iter().try_for_each(|(key, value)| {
            self.set(key.get_ref(), value, at(key.span().start), places)
        })
    }

    fn set(
        &mut self,
        key: &str,
        value: &Value,
        place: String,
        places: &mut Places,
    ) -> Result<(), String> {
        let Some(&(key, set)) = KEYS.iter().find(|(known, _)| *known == key) else {
            let likeness = |known: &&str| strsim::jaro_winkler(known, &key.to_lowercase());
            let nearest = KEYS
                .iter()
                .map(|(known, _)| *known)
                .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            let sections = if value.is_table() { ", and there are no [sections]" } else { "" };
            return Err(format!(
                "{place}: unknown key {key:?}; the nearest valid key is {}{sections}",
                nearest.unwrap_or_default()
            ));
        };
        set(self, value).map_err(|expected| format!("{place}: {key}: {expected}"))?;
        places.insert(key, place);
        Ok(())
    }
}
