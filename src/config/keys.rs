//! The table of keys: which setting each one sets, and which values it takes.

use mortarmq::protocol::MAX_PARTITIONS;
use mortarmq_shards::model::MAX_SHARDS;
use toml::Value;
use tracing::level_filters::LevelFilter;

use super::settings::{Config, LogFormat};
use super::units::DURATION_MAX_MS;
use super::value::{
    self, Valid, address, address_or_off, flag, list, millis, number, path, size, string, word,
};

pub type Setter = fn(&mut Config, &Value) -> Valid<()>;

macro_rules! keys {
    ($value:ident; $($($field:ident).+ as $key:literal = $parsed:expr,)+) => {
        pub const KEYS: &[(&str, Setter)] = &[$(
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
    join as "join" = list(v, value::advertised)?,
    peer_secret as "peer_secret" = Some(string(v)?.to_owned()),
    peer_secret_file as "peer_secret_file" = Some(path(v)?),
    data_dir as "data_dir" = path(v)?,
    listen_client as "listen_client" = address(v)?,
    listen_peer as "listen_peer" = Some(address(v)?),
    listen_admin as "listen_admin" = address(v)?,
    listen_health as "listen_health" = address_or_off(v)?,
    listen_ws as "listen_ws" = address_or_off(v)?,
    listen_kafka as "listen_kafka" = address_or_off(v)?,
    listen_sqs as "listen_sqs" = address_or_off(v)?,
    advertise_kafka as "advertise_kafka" = Some(value::advertised(v)?),
    kafka_auto_create as "kafka_auto_create" = flag(v)?,
    policy.kafka_group_retention_ms as "kafka_group_retention_ms" = millis(v, 1..=DURATION_MAX_MS)?,
    ws_origins as "ws_origins" = list(v, origin)?,
    allow_anonymous as "allow_anonymous" = flag(v)?,
    tokens_file as "tokens_file" = Some(path(v)?),
    tls_cert_file as "tls_cert_file" = Some(path(v)?),
    tls_key_file as "tls_key_file" = Some(path(v)?),
    tls_ca_file as "tls_ca_file" = Some(path(v)?),
    cores as "cores" = Some(list(v, |cpu| number(cpu, 0..=1023))?),
    admin_core as "admin_core" = Some(number(v, 0..=1023)?),
    shards as "shards" = Some(number(v, 1..=MAX_SHARDS.into())?),
    spreads_leaders as "leaders" = word(v, &[("spread", true), ("single", false)])?,
    segment_max_bytes as "segment_max_bytes" = size(v, 1 << 20..=2 << 30)?,
    policy.retention_ms as "retention_ms" = millis(v, 0..=DURATION_MAX_MS)?,
    policy.dedup_retention_ms as "dedup_retention_ms" = millis(v, 1..=DURATION_MAX_MS)?,
    policy.commit_interval_ms as "commit_interval_ms" = millis(v, 0..=1000)?,
    policy.topic_max_bytes as "topic_max_bytes" = Some(size(v, 1..=1 << 62)?),
    policy.disk_max_bytes as "disk_max_bytes" = Some(size(v, 4 << 20..=u64::MAX)?),
    policy.memory_max_bytes as "memory_max_bytes" = size(v, 64 << 20..=u64::MAX)?,
    policy.partition_default_count as "partition_default_count" = Some(number(v, 1..=MAX_PARTITIONS.into())?),
    policy.delivery_lease_ms as "delivery_lease_ms" = millis(v, 1..=DURATION_MAX_MS)?,
    policy.delivery_max_attempts as "delivery_max_attempts" = number(v, 1..=65_535)?,
    policy.delivery_backoff_ms as "delivery_backoff_ms" = millis(v, 0..=DURATION_MAX_MS)?,
    credit_initial_count as "credit_initial_count" = number(v, 1..=65_535)?,
    poll_max_wait_ms as "poll_max_wait_ms" = millis(v, 0..=65_535)?,
    max_connections as "max_connections" = number(v, 1..=1_000_000)?,
    metrics_enabled as "metrics_enabled" = flag(v)?,
    policy.e2e_latency_enabled as "e2e_latency_enabled" = flag(v)?,
    log_level as "log_level" = word(v, &LEVELS)?,
    log_format as "log_format" = word(v, &[("text", LogFormat::Text), ("json", LogFormat::Json)])?,
}

fn origin(value: &Value) -> Valid<String> {
    let expected = "expected origins such as \"https://app.example.com\", with no path or wildcard";
    value::origin(string(value)?).ok_or_else(|| expected.to_owned())
}
