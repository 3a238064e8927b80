//! Reads the text files that a person writes: the configuration, tokens, secrets and certificates.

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
    if bytes.len() as u64 > FILE_MAX_BYTES {
        return Err(format!("{shown} is over 16 MiB; check the path"));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    match text.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER)) {
        Some(offset) => {
            let line = line_of(&text, offset);
            Err(format!("{shown}, line {line}: this is not UTF-8 text; save the file as UTF-8"))
        }
        None => Ok(text),
    }
}

/// The number of the line, from 1, that holds the byte at `offset`.
pub fn line_of(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}
