//! Turns the lines that `pub` reads into values, and warns once of each oddity that it keeps.

use super::output::tell;

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

#[derive(Default)]
pub struct Lines {
    crlf: bool,
    skip_empty: bool,
    count: u64,
    warned_of_windows: bool,
    warned_of_empty: bool,
}

impl Lines {
    pub fn new(crlf: bool, skip_empty: bool) -> Self {
        Self { crlf, skip_empty, ..Self::default() }
    }

    /// How many lines there have been.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// What to publish for the next line, if anything.
    pub fn value_of<'a>(&mut self, line: &'a [u8]) -> Option<&'a [u8]> {
        self.count += 1;
        let number = self.count;
        let unmarked = line.strip_prefix(BYTE_ORDER_MARK).filter(|_| number == 1).unwrap_or(line);
        let plain = unmarked.strip_suffix(b"\r").unwrap_or(unmarked);
        let value = if self.crlf { plain } else { line };
        if plain.is_empty() && self.skip_empty {
            return None;
        }
        if value.len() > plain.len() && !std::mem::replace(&mut self.warned_of_windows, true) {
            let oddity =
                if line.ends_with(b"\r") { "ends in CRLF" } else { "has a byte-order mark" };
            tell(&format!("warning: line {number} {oddity}, and its bytes are kept; see --crlf"));
        }
        if plain.is_empty() && !std::mem::replace(&mut self.warned_of_empty, true) {
            tell(&format!("warning: line {number} is empty, and is published; see --skip-empty"));
        }
        Some(value)
    }
}
