//! Turns what `pub` reads from standard input into values, one for each line.

use encoding_rs::{Decoder, DecoderResult, UTF_8};

use super::failure::Failure;
use super::output::tell;

pub struct Lines {
    /// Reads UTF-8, or UTF-16 with a byte-order mark. `None` keeps every byte.
    decoder: Option<Decoder>,
    skip_empty: bool,
    count: u64,
    warned_of_empty: bool,
}

impl Lines {
    pub fn new(raw: bool, skip_empty: bool) -> Self {
        let decoder = (!raw).then(|| UTF_8.new_decoder());
        Self { decoder, skip_empty, count: 0, warned_of_empty: false }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// Appends the next `input`, which is empty at the end, to `buffer`. It stops and returns false
    /// at the first byte that is not text.
    pub fn decode(&mut self, input: &[u8], buffer: &mut Vec<u8>) -> bool {
        let Some(decoder) = &mut self.decoder else {
            buffer.extend_from_slice(input);
            return true;
        };
        let most = decoder.max_utf8_buffer_length_without_replacement(input.len());
        let mut text = String::with_capacity(most.expect("one read is small"));
        let (result, _) =
            decoder.decode_to_string_without_replacement(input, &mut text, input.is_empty());
        // UTF-16 with no mark can be valid UTF-8, in which every other byte is zero.
        let zero = text.find('\0');
        buffer.extend_from_slice(&text.as_bytes()[..zero.unwrap_or(text.len())]);
        result == DecoderResult::InputEmpty && zero.is_none()
    }

    /// The failure for the next line, once `decode` has stopped in it.
    pub fn not_text(&self) -> Failure {
        Failure::Refused(format!(
            "line {} is not text: it has a zero byte, or is neither UTF-8 nor UTF-16 with a byte-order \
             mark; convert it, as with `iconv -f WINDOWS-1252 -t UTF-8`, or add --raw to keep every byte",
            self.count + 1
        ))
    }

    /// What ends the lines that remain at the end of the input. Text that had no LF at all may end
    /// them with CR alone, as spreadsheets on a Mac do. Elsewhere a CR inside a line is content.
    pub fn last_ending(&self) -> u8 {
        if self.decoder.is_some() && self.count == 0 { b'\r' } else { b'\n' }
    }

    /// What to publish for the next line, if anything.
    pub fn value_of<'a>(&mut self, mut line: &'a [u8]) -> Option<&'a [u8]> {
        self.count += 1;
        while let (Some(_), [rest @ .., b'\r']) = (&self.decoder, line) {
            line = rest;
        }
        if self.decoder.is_some() {
            // Each of several files that `cat` has joined brings its own mark.
            line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        }
        if line.is_empty() && self.skip_empty {
            return None;
        }
        if line.is_empty() && !std::mem::replace(&mut self.warned_of_empty, true) {
            let number = self.count;
            tell(&format!("warning: line {number} is empty, and is published; see --skip-empty"));
        }
        Some(line)
    }
}
