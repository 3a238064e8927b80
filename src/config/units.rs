//! Durations and sizes, as the configuration and the command line spell them.

use std::time::Duration;

use bytesize::ByteSize;

/// The longest duration, a hundred years. Adding it to a time cannot overflow.
pub const DURATION_MAX_MS: u64 = 100 * 365 * 86_400_000;

/// Reads `500ms`, `30S` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if is_ambiguous_duration(text) {
        return Err("`M` could mean minutes or months; write `m` or `months`".to_owned());
    }
    let expected =
        "expected a duration with its unit, such as 500ms, 30s, 10m or 7d, of at most 100 years";
    match humantime::parse_duration(&text.trim().to_lowercase()) {
        Ok(duration) if duration.as_millis() <= DURATION_MAX_MS.into() => Ok(duration),
        _ => Err(expected.to_owned()),
    }
}

/// Whether it has the unit `M`.
pub fn is_ambiguous_duration(text: &str) -> bool {
    text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M")
}

/// Reads `4096`, `64 MiB` or `1.5GB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let mut text = text.trim().replace('_', "").to_ascii_lowercase();
    // Here a bare prefix is binary, as in `64M`. `bytesize` would read it as decimal.
    if text.ends_with(['k', 'm', 'g', 't', 'p']) {
        text.push('i');
    }
    // `1e` is a number that was cut short, not an exabyte.
    let bytes = text.parse().ok().filter(|_| !text.contains('e')).map(|ByteSize(bytes)| bytes);
    bytes
        .filter(|bytes| *bytes < 1 << 62)
        .ok_or_else(|| "expected a size such as 1048576 or \"64 MiB\"".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_read_in_any_case() {
        for (text, ms) in
            [("30S", 30_000), ("500MS", 500), (" 2 Min ", 120_000), ("1H 30m", 5_400_000)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
    }

    #[test]
    fn a_capital_m_alone_is_neither_minutes_nor_months() {
        for text in ["10M", "1H30M", "10 M 5s"] {
            assert!(parse_duration(text).unwrap_err().contains("minutes or months"), "{text}");
        }
    }

    #[test]
    fn every_released_spelling_of_a_size_keeps_its_value() {
        for (text, bytes) in [
            ("0", 0),
            ("4096", 4096),
            ("1_048_576", 1 << 20),
            ("512B", 512),
            ("512 b", 512),
            // A bare prefix is binary, like one with `i`. Only a prefix with `B` alone is decimal.
            ("1k", 1 << 10),
            ("1M", 1 << 20),
            (" 2 G ", 2 << 30),
            ("3t", 3 << 40),
            ("1Ki", 1 << 10),
            ("1mi", 1 << 20),
            ("1 GI", 1 << 30),
            ("1Ti", 1 << 40),
            ("1KiB", 1 << 10),
            ("64 MiB", 64 << 20),
            ("64mib", 64 << 20),
            ("64\tMiB", 64 << 20),
            ("64\u{a0}MiB", 64 << 20),
            ("1_024 GiB", 1 << 40),
            ("4194303 TiB", (1 << 62) - (1 << 40)),
            ("1kB", 1000),
            ("1Mb", 1_000_000),
            ("1.5GB", 1_500_000_000),
            ("2 tb", 2_000_000_000_000),
            (".5G", 1 << 29),
            ("5.M", 5 << 20),
            // A fraction of a byte is dropped, not rounded.
            ("1.7 KiB", 1740),
            ("4611686018427387903", (1 << 62) - 1),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn any_other_size_is_refused() {
        for text in [
            "",
            "MiB",
            "-1",
            "1.5",
            "1e6",
            "1e",
            "1.2.3 MB",
            "1,5 GB",
            "1 000",
            "3 parsecs",
            "5 é",
            "4194304 TiB",
            "99999999999 TiB",
        ] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
