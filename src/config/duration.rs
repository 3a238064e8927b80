//! Durations, as the configuration and the command line spell them.

use std::time::Duration;

/// The longest duration, a hundred years. Adding it to a time cannot overflow.
pub const DURATION_MAX_MS: u64 = 100 * 365 * 86_400_000;

/// Reads `500ms`, `30S` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if is_ambiguous_duration(text) {
        return Err("`M` could mean minutes or months; write `m` or `months`".to_owned());
    }
    humantime::parse_duration(text.trim().to_lowercase().as_str())
        .ok()
        .filter(|duration| duration.as_millis() <= DURATION_MAX_MS.into())
        .ok_or_else(|| {
            "expected a duration with its unit, such as 500ms, 30s, 10m or 7d, of at most 100 years"
                .to_owned()
        })
}

/// Whether it has the unit `M`.
pub fn is_ambiguous_duration(text: &str) -> bool {
    text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M")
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
}
