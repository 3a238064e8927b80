//! Turns one TOML value into one typed setting. An error says what was expected.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde::Deserialize;
use toml::Value;

use super::units::{parse_duration, parse_size};

pub type Valid<T> = Result<T, String>;

/// An entry of `peers`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PeerEntry {
    pub node_id: u64,
    pub peer: String,
    pub client: String,
}

pub fn number<T: TryFrom<u64>>(value: &Value, range: RangeInclusive<u64>) -> Valid<T> {
    let number = value.as_integer().and_then(|number| u64::try_from(number).ok());
    let fitting =
        number.filter(|number| range.contains(number)).and_then(|number| T::try_from(number).ok());
    fitting.ok_or_else(|| {
        format!("expected a whole number from {} to {}, with no quotes", range.start(), range.end())
    })
}

/// A number of milliseconds, or a duration with its unit.
pub fn millis(value: &Value, range: RangeInclusive<u64>) -> Valid<u64> {
    let ms = match value.as_str() {
        Some(text) => Some(parse_duration(text)?.as_millis() as u64),
        None => value.as_integer().and_then(|ms| u64::try_from(ms).ok()),
    };
    ms.filter(|ms| range.contains(ms)).ok_or_else(|| {
        let (least, most) = range.into_inner();
        format!("expected {least} to {most} milliseconds, as a whole number or such as \"30s\"")
    })
}

pub fn size(value: &Value, range: RangeInclusive<u64>) -> Valid<u64> {
    let bytes = parse_size(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))?;
    let (least, most) = range.into_inner();
    match bytes {
        0 if least == 1 => Err("expected more than 0; for no limit, leave it out".to_owned()),
        _ if bytes < least => Err(format!("expected at least {} MiB", least >> 20)),
        _ if bytes > most => Err(format!("expected at most {} MiB", most >> 20)),
        _ => Ok(bytes),
    }
}

pub fn flag(value: &Value) -> Valid<bool> {
    value.as_bool().ok_or_else(|| "expected true or false, with no quotes".to_owned())
}

pub fn string(value: &Value) -> Valid<&str> {
    Ok(value.as_str().filter(|text| !text.is_empty()).ok_or("expected some text, in quotes")?)
}

/// Expands `~`, and refuses what else only a shell would expand. A path that exists as it is
/// written is kept, since it may hold a node's data.
pub fn path(value: &Value) -> Valid<PathBuf> {
    let text = string(value)?;
    let path = PathBuf::from(text);
    if path.exists() || !(text.starts_with(['~', '$']) || text.contains("/$")) {
        return Ok(path);
    }
    let home = path.strip_prefix("~").ok().filter(|_| !text.contains("/$"));
    let unexpanded = "variables and other users' homes are not expanded; write the path in full";
    Ok(home.and_then(|rest| Some(std::env::home_dir()?.join(rest))).ok_or(unexpanded)?)
}

pub fn word<T: Copy>(value: &Value, words: &[(&str, T)]) -> Valid<T> {
    let text = value.as_str().unwrap_or_default().trim();
    let entry = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
    let names = || words.iter().map(|(word, _)| format!("{word:?}")).collect::<Vec<_>>().join(", ");
    entry.map(|(_, meaning)| *meaning).ok_or_else(|| format!("expected one of {}", names()))
}

pub fn address(value: &Value) -> Valid<SocketAddr> {
    let resolved = value.as_str().and_then(|text| text.trim().to_socket_addrs().ok());
    let expected = "expected an address of this host with a port, such as \"127.0.0.1:7188\"";
    Ok(resolved.and_then(|all| all.min_by_key(SocketAddr::is_ipv6)).ok_or(expected)?)
}

pub fn address_or_off(value: &Value) -> Valid<Option<SocketAddr>> {
    word(value, &[("off", None)]).or_else(|_| address(value).map(Some))
}

/// An address that others connect to, and so need not resolve here.
pub fn advertised(value: &Value) -> Valid<String> {
    reachable(string(value)?)
}

pub fn reachable(text: &str) -> Valid<String> {
    let address = text.trim();
    let has_host = host_of(address).is_some_and(|host| !host.contains(['*', ' ', ',']));
    let is_plain = text.len() <= 300 && !text.contains(char::is_control);
    let expected =
        "expected a host and port that others can reach, such as \"mq1.example.com:9092\"";
    match has_host && is_plain && !is_unspecified(address) {
        true => Ok(address.to_owned()),
        false => Err(expected.to_owned()),
    }
}

pub fn host_of(address: &str) -> Option<&str> {
    let (host, port) = address.rsplit_once(':')?;
    (!host.is_empty() && !host.contains('/') && port.parse().is_ok_and(|port: u16| port > 0))
        .then_some(host)
}

/// Whether a `HOST:PORT` names `0.0.0.0` or `[::]`, which can be listened on, but not connected to
/// from elsewhere.
pub fn is_unspecified(address: &str) -> bool {
    let host = host_of(address).unwrap_or_default().trim_matches(['[', ']']);
    host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
}

pub fn list<T>(value: &Value, item: impl Fn(&Value) -> Valid<T>) -> Valid<Vec<T>> {
    value.as_array().ok_or("expected a list in square brackets")?.iter().map(item).collect()
}

/// `scheme://host[:port]` in lower case, without the scheme's default port.
pub fn origin(text: &str) -> Option<String> {
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let (scheme, host) = text.split_once("://")?;
    let host = match scheme {
        "http" => host.strip_suffix(":80").unwrap_or(host),
        "https" => host.strip_suffix(":443").unwrap_or(host),
        _ => host,
    };
    (!scheme.is_empty() && !host.is_empty() && !host.contains(['/', '*', ' ']))
        .then(|| format!("{scheme}://{host}"))
}

pub fn peers(value: &Value) -> Valid<Vec<PeerEntry>> {
    let entry = |entry: &Value| {
        let shape = "each entry is { node_id = 1, peer = \"host:7189\", client = \"host:7188\" }";
        let entry: PeerEntry =
            entry.clone().try_into().map_err(|error| format!("{}; {shape}", error.message()))?;
        match entry {
            PeerEntry { node_id: 0, .. } => Err("a node_id is at least 1".to_owned()),
            _ if host_of(&entry.peer).and(host_of(&entry.client)).is_none() => {
                Err(format!("an address lacks its host or port; {shape}"))
            }
            _ => Ok(entry),
        }
    };
    let mut peers = list(value, entry)?;
    peers.sort_by_key(|peer| peer.node_id);
    let clash = |(at, a): (usize, &PeerEntry)| {
        peers[..at].iter().any(|b| a.node_id == b.node_id || a.peer == b.peer)
    };
    match peers.len() {
        _ if peers.iter().enumerate().any(clash) => {
            Err("two entries share a node_id or a peer address; give each its own".to_owned())
        }
        0 | 3 | 5 => Ok(peers),
        count => Err(format!(
            "expected 3 or 5 entries, this node included, but there are {count}; for any other count, use `mortarmq cluster add`"
        )),
    }
}
