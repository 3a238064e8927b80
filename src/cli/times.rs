//! The times and the positions in a partition that flags take.

use jiff::civil::{self, Time};
use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::commands::grammar::Point;
use crate::config::{is_ambiguous_duration, parse_duration};

/// Reads a time, or a duration ago, as microseconds of Unix time.
pub fn time(text: &str) -> Result<u64, String> {
    time_in(text, &TimeZone::system())
}

/// Reads a time that may lie ahead, for which a duration ago would be a surprise.
pub fn moment(text: &str) -> Result<u64, String> {
    let text = text.trim();
    if parse_duration(text).is_ok() {
        return Err("that is a duration; give it to --delay".to_owned());
    }
    let since = since_epoch(text, &TimeZone::system());
    let since = since.map_err(|problem| problem.replace(", or a duration ago such as 10m", ""))?;
    Ok(since.as_micros().max(0) as u64)
}

fn time_in(text: &str, local: &TimeZone) -> Result<u64, String> {
    let text = text.trim();
    let unix_us = match parse_duration(text.trim_start_matches('-').trim_end_matches("ago")) {
        Ok(ago) => Timestamp::now().as_duration().as_micros() - ago.as_micros() as i128,
        Err(ambiguous) if is_ambiguous_duration(text) => return Err(ambiguous),
        Err(_) => since_epoch(text, local)?.as_micros(),
    };
    Ok(unix_us.max(0) as u64)
}

/// A date alone means its midnight. A time needs an offset, unless local time is UTC. This avoids
/// `Timestamp`, whose range ends before `9999-12-31`.
fn since_epoch(text: &str, local: &TimeZone) -> Result<SignedDuration, String> {
    let expected = "expected a time such as 2026-01-31T23:00:00Z, or a duration ago such as 10m";
    let text = cut_to_nanoseconds(&pad_offset(&join_offset(text)));
    let pieces = Pieces::parse(&text).map_err(|_| expected)?;
    // A named zone is not looked up, and must not be read as UTC.
    if pieces.date().year() < 1970 || pieces.time_zone_annotation().is_some() {
        return Err(expected.to_owned());
    }
    let civil = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
    let offset_s = match (pieces.to_numeric_offset(), local.to_zoned_datetime(civil)) {
        (Some(offset), _) => offset.seconds(),
        (None, Ok(here)) if here.offset().seconds() != 0 => {
            let (zone, here) = (here.strftime("%Z, UTC%:z"), here.strftime("%FT%T%:z"));
            return Err(format!(
                "the time has no zone, and local time ({zone}) is not UTC; write {here} for local \
                 time, or {civil}Z for UTC"
            ));
        }
        (None, _) => 0,
    };
    let epoch = civil::date(1970, 1, 1).to_datetime(Time::midnight());
    Ok(civil.duration_since(epoch) - SignedDuration::from_secs(offset_s.into()))
}

/// People and programs write `09:00 UTC`, `09:00 +0100` and `09:00 GMT+1`.
fn join_offset(text: &str) -> String {
    let text = text.to_ascii_uppercase().replace("GMT", "UTC");
    let text = text.replace("UTC+", "+").replace("UTC-", "-").replace("UTC", "Z");
    let text = text.replace(" Z", "Z").replace(" +", "+").replace(" -", "-");
    match text.as_bytes() {
        [_, _, _, _, b'-', _, _, b'-', _, _, b'Z'] => format!("{}T00:00Z", &text[..10]),
        _ => text,
    }
}

/// People write `+1:00` or `+1` for `+01:00`.
fn pad_offset(text: &str) -> String {
    match text.as_bytes() {
        [.., b'+' | b'-', b'0'..=b'9', b':', b'0'..=b'9', b'0'..=b'9'] => {
            let (time, offset) = text.split_at(text.len() - 4);
            format!("{time}0{offset}")
        }
        [.., b':', _, _, b'+' | b'-', b'0'..=b'9'] => {
            let (time, offset) = text.split_at(text.len() - 1);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn time(text: &str) -> Result<u64, String> {
        time_in(text, &TimeZone::UTC)
    }

    #[test]
    fn a_time_is_read_as_people_write_it() {
        for text in [
            "1970-01-02 01:00+01:00",
            "1970-01-02T00:00Z",
            "1970-01-02T01:00:00+0100",
            "1970-01-02 01:00:00 +0100",
            "1970-01-02 00:00:00 UTC",
            "1970-01-02 00:00 utc",
            "1970-01-02 UTC",
            "1970-01-02 02:00 GMT+2",
        ] {
            let east = TimeZone::fixed(jiff::tz::offset(9));
            assert_eq!(time_in(text, &east), Ok(86_400_000_000), "{text}");
        }
    }

    #[test]
    fn a_time_with_no_zone_is_refused_where_local_time_is_not_utc() {
        let london = TimeZone::posix("GMT0BST,M3.5.0/1,M10.5.0").unwrap();
        assert_eq!(time_in("2026-01-31 23:00", &london), Ok(1_769_900_400_000_000));
        for text in ["2026-07-01 00:00", "2026-07-01"] {
            let problem = time_in(text, &london).unwrap_err();
            assert!(problem.contains("BST") && problem.contains("2026-07-01T00:00:00+01:00"));
        }
    }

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
            assert_eq!(time(text), Ok(86_400_000_000), "{text}");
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
