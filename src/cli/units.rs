//! The values that flags take. An error says what was expected.

use std::time::Duration;

use jiff::civil::{self, Time};
use jiff::fmt::temporal::Pieces;
use jiff::{SignedDuration, Timestamp};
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

/// Reads a time, or a duration ago, as microseconds of Unix time.
pub fn time(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let unix_us = match duration(text.trim_start_matches('-').trim_end_matches("ago").trim()) {
        Ok(ago) => Timestamp::now().as_duration().as_micros() - ago.as_micros() as i128,
        Err(_) => since_epoch(text)
            .ok_or("expected a time such as 2026-01-31T23:00:00Z, or a duration ago such as 10m")?
            .as_micros(),
    };
    Ok(unix_us.max(0) as u64)
}

/// A date alone means its midnight, and a time with no offset is in UTC. This avoids `Timestamp`,
/// whose range ends before `9999-12-31`.
fn since_epoch(text: &str) -> Option<SignedDuration> {
    let text = cut_to_nanoseconds(&pad_offset(text));
    let pieces = Pieces::parse(&text).ok()?;
    // A named zone cannot be looked up, and must not be read as UTC.
    if pieces.date().year() < 1970 || pieces.time_zone_annotation().is_some() {
        return None;
    }
    let local = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
    let offset_s = pieces.to_numeric_offset().map_or(0, |offset| offset.seconds());
    let epoch = civil::date(1970, 1, 1).to_datetime(Time::midnight());
    Some(local.duration_since(epoch) - SignedDuration::from_secs(offset_s.into()))
}

/// People write `+1:00` for `+01:00`.
fn pad_offset(text: &str) -> String {
    match text.as_bytes() {
        [.., b'+' | b'-', b'0'..=b'9', b':', b'0'..=b'9', b'0'..=b'9'] => {
            let (time, offset) = text.split_at(text.len() - 4);
            format!("{time}0{offset}")
        }
        _ => text.to_owned(),
    }
}

/// RFC 3339 allows a fraction of any length, and `jiff` only nine digits.
fn cut_to_nanoseconds(text: &str) -> String {
    let Some((whole, rest)) = text.split_once('.') else { return text.to_owned() };
    let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
    format!("{whole}.{}{}", &rest[..digits.min(9)], &rest[digits..])
}

pub fn show_time(unix_us: u64) -> String {
    let time = Timestamp::from_microsecond(unix_us.min(1 << 57) as i64);
    format!("{:.3}", time.expect("2^57 microseconds is before the year 9999"))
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
    setting(text, || crate::config::parse_size(text))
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

    #[test]
    fn every_released_spelling_of_a_time_keeps_its_value() {
        for (text, unix_us) in [
            ("2026-01-31T23:00:00", 1_769_900_400_000_000),
            (" 2026-01-31 23:00:00Z ", 1_769_900_400_000_000),
            ("2026-01-31 23:00:00-00:00", 1_769_900_400_000_000),
            ("2026-02-01T00:00:00+1:00", 1_769_900_400_000_000),
            ("2026-02-01T22:59:00+23:59", 1_769_900_400_000_000),
            ("2026-01-31T23:00:00.1234567Z", 1_769_900_400_123_456),
            ("2026-01-31T23:00:00.123456789012+00:00", 1_769_900_400_123_456),
            ("2016-12-31T23:59:60Z", 1_483_228_799_000_000),
            ("1970-01-01T00:00:00+01:00", 0),
            ("9999-12-31T23:59:59Z", 253_402_300_799_000_000),
            ("99y ago", 0),
        ] {
            assert_eq!(time(text), Ok(unix_us), "{text}");
        }
    }

    #[test]
    fn a_duration_counts_back_from_now() {
        let now_us = || Timestamp::now().as_microsecond() as u64;
        for text in ["10m", "-10m", "10m ago", "9min 60s"] {
            let (before_us, parsed_us) = (now_us(), time(text).unwrap());
            assert!((before_us..=now_us()).contains(&(parsed_us + 600_000_000)), "{text}");
        }
    }

    #[test]
    fn an_impossible_time_is_refused() {
        for text in [
            "2026-01-31T23:00:00+99:99",
            "2026-01-31T23:00:00+01:60",
            "2026-02-30",
            "2026-01-31T24:00:00Z",
            "1969-12-31",
            "2026-01-31T23:00:00[Europe/Paris]",
            "1769900400",
        ] {
            assert!(time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_is_shown_in_utc_to_the_millisecond() {
        assert_eq!(show_time(0), "1970-01-01T00:00:00.000Z");
        assert_eq!(show_time(1_769_900_400_999_999), "2026-01-31T23:00:00.999Z");
        assert_eq!(show_time(u64::MAX), show_time(1 << 57));
    }
}
