//! Text files as people save them, and the sizes and durations in them.

use std::io::Read;
use std::path::Path;

const FILE_MAX_BYTES: u64 = 16 << 20;

/// Reads UTF-8, or UTF-16 with a byte-order mark, with any line endings.
pub fn read(path: &Path) -> Result<String, String> {
    let (mut bytes, shown) = (Vec::new(), path.display());
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(FILE_MAX_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| {
        format!("cannot read {shown}: {error}; check the path and its permissions")
    })?;
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes[2..].as_chunks().0.iter().map(|pair| unit(*pair)).collect();
        String::from_utf16(&units)
            .map_err(|_| format!("{shown} is not valid UTF-16; save it as UTF-8"))
    };
    let text = match bytes.as_slice() {
        _ if bytes.len() as u64 > FILE_MAX_BYTES => {
            return Err(format!("{shown} is over 16 MiB; check the path"));
        }
        [0xFF, 0xFE, ..] => utf16(u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] => utf16(u16::from_be_bytes)?,
        _ if bytes.contains(&0) => {
            return Err(format!("{shown} holds NUL bytes; save it as UTF-8 text"));
        }
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            format!(
                "{shown}, line {}: this is not UTF-8; save the file as UTF-8",
                line_of(valid, valid.len())
            )
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// The line, from 1, that holds a byte.
pub fn line_of(text: impl AsRef<[u8]>, offset: usize) -> usize {
    1 + text.as_ref().iter().take(offset).filter(|byte| **byte == b'\n').count()
}

/// Reads `4096`, `64 MiB` or `1.5GB`.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim().replace('_', "");
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let power = unit.chars().next().and_then(|prefix| "kmgt".find(prefix)).map(|at| at as u32 + 1);
    let factor = match (power, unit.get(1..)) {
        (None, _) if unit.is_empty() || unit == "b" => Some(1),
        (Some(power), Some("b")) => Some(1000u64.pow(power)),
        (Some(power), Some("" | "i" | "ib")) => Some(1024u64.pow(power)),
        _ => None,
    };
    let bytes = factor.and_then(|factor| match number.parse::<u64>() {
        Ok(whole) => whole.checked_mul(factor),
        Err(_) => number
            .parse::<f64>()
            .ok()
            .filter(|_| factor > 1)
            .map(|part| (part * factor as f64) as u64),
    });
    bytes
        .filter(|bytes| *bytes < 1 << 62)
        .ok_or_else(|| "expected a size such as 1048576 or \"64 MiB\"".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_released_spelling_keeps_its_value() {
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
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in [
            "",
            "MiB",
            "-1",
            "1.5",
            "1e6",
            "1.2.3 MB",
            "1,5 GB",
            "1 000",
            "3 parsecs",
            "5 é",
            "4194304 TiB",
            "99999999999 TiB",
        ] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
