//! The values that flags take. An error says what was expected.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

/// A place in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    Earliest,
    Latest,
    Sequence(u64),
    UnixUs(u64),
}

impl Point {
    pub fn json(self) -> Value {
        match self {
            Self::Earliest => json!("earliest"),
            Self::Latest => json!("latest"),
            Self::Sequence(sequence) => json!({ "sequence": sequence }),
            Self::UnixUs(time_us) => json!({ "unix_us": time_us }),
        }
    }
}

/// A value, or `None` to go back to the default.
#[derive(Clone, Copy, Debug)]
pub struct Setting(pub Option<u64>);

pub fn servers(text: &str) -> Result<String, String> {
    let is_address = |server: &str| {
        server.trim().rsplit_once(':').is_some_and(|(host, port)| {
            !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok()
        })
    };
    text.split(',')
        .all(is_address)
        .then(|| text.to_owned())
        .ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:7188".to_owned())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text)
        .ok()
        .filter(|duration| duration.as_millis() <= crate::config::DURATION_MAX_MS.into());
    duration.ok_or_else(|| {
        "expected a duration with its unit, such as 500ms, 30s, 10m or 7d".to_owned()
    })
}

/// Microseconds of Unix time.
pub fn time(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let ago = duration(text.trim_start_matches('-').trim_end_matches("ago").trim()).ok();
    let time = ago
        .map(|ago| SystemTime::now().checked_sub(ago).unwrap_or(UNIX_EPOCH))
        .or_else(|| rfc3339(text));
    let time =
        time.ok_or("expected a time such as 2026-01-31T23:00:00Z, or a duration ago such as 10m")?;
    Ok(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64)
}

/// A time with no offset is in UTC.
fn rfc3339(text: &str) -> Option<SystemTime> {
    let Some((local, offset)) =
        text.get(19..).and_then(|zone| zone.find(['+', '-'])).map(|at| text.split_at(19 + at))
    else {
        let midnight = || humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")).ok();
        return humantime::parse_rfc3339_weak(text).ok().or_else(midnight);
    };
    let (hours, minutes) = offset[1..].split_once(':')?;
    let shift = Duration::from_secs(
        60 * (60 * u64::from(hours.parse::<u8>().ok()?) + u64::from(minutes.parse::<u8>().ok()?)),
    );
    let local = humantime::parse_rfc3339_weak(local).ok()?;
    if offset.starts_with('+') { local.checked_sub(shift) } else { local.checked_add(shift) }
}

pub fn show_time(unix_us: u64) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_micros(unix_us.min(1 << 57)))
        .to_string()
}

pub fn point(text: &str) -> Result<Point, String> {
    match text.to_ascii_lowercase().as_str() {
        "earliest" => Ok(Point::Earliest),
        "latest" => Ok(Point::Latest),
        _ => text.parse().map(Point::Sequence).or_else(|_| time(text).map(Point::UnixUs)),
    }
    .map_err(|expected| format!("{expected}; or earliest, latest or a sequence"))
}

fn setting(text: &str, parse: impl FnOnce() -> Result<u64, String>) -> Result<Setting, String> {
    if ["none", "default"].contains(&text.to_ascii_lowercase().as_str()) {
        Ok(Setting(None))
    } else {
        parse().map(|value| Setting(Some(value)))
    }
}

pub fn duration_setting(text: &str) -> Result<Setting, String> {
    setting(text, || duration(text).map(|duration| duration.as_millis() as u64))
}

pub fn size_setting(text: &str) -> Result<Setting, String> {
    setting(text, || crate::config::text::size(text))
}

pub fn number_setting(text: &str) -> Result<Setting, String> {
    setting(text, || text.parse().map_err(|_| "expected a whole number".to_owned()))
}

pub fn header(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

pub fn separator(text: &str) -> Result<String, String> {
    match text {
        "" => Err("expected at least one character".to_owned()),
        "\\t" => Ok("\t".to_owned()),
        _ => Ok(text.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_point_is_a_word_a_sequence_or_a_time_in_any_zone() {
        assert_eq!((point("LATEST"), point("17")), (Ok(Point::Latest), Ok(Point::Sequence(17))));
        for text in [
            "1970-01-02T00:00:00Z",
            "1970-01-02 00:00:00",
            "1970-01-02",
            "1970-01-02T01:30:00+01:30",
            "1970-01-01T22:00:00.0-02:00",
        ] {
            assert_eq!(point(text), Ok(Point::UnixUs(86_400_000_000)), "{text}");
        }
        assert!(point("yesterday").is_err());
    }
}
