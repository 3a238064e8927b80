//! Tables: aligned on a terminal, bare TSV in a pipe, and JSON on request.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

/// How wide a column of a streamed table can grow.
const STREAMED_WIDTH_MAX: usize = 40;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Aligned,
    Tsv,
    Json,
}

impl Style {
    pub fn choose(json: bool) -> Self {
        match (json, io::stdout().is_terminal()) {
            (true, _) => Self::Json,
            (false, true) => Self::Aligned,
            (false, false) => Self::Tsv,
        }
    }

    /// Prints an answer: as it is for JSON, and otherwise these fields of each of its `rows`.
    pub fn print(self, answer: &Value, rows: &[Value], columns: &[&str]) -> io::Result<()> {
        let mut out = io::stdout().lock();
        match self {
            Self::Json => writeln!(out, "{answer}"),
            _ => Table::new(self, columns).write(&mut out, rows),
        }
    }
}

/// A table that may be written a few rows at a time. For JSON, each row is a line.
pub struct Table {
    style: Style,
    columns: Vec<String>,
    widths: Vec<usize>,
}

impl Table {
    pub fn new(style: Style, columns: &[&str]) -> Self {
        Self {
            style,
            columns: columns.iter().map(|name| (*name).to_owned()).collect(),
            widths: Vec::new(),
        }
    }

    pub fn write(&mut self, out: &mut impl Write, rows: &[Value]) -> io::Result<()> {
        if self.style == Style::Json {
            return out.write_all(
                rows.iter().map(|row| format!("{row}\n")).collect::<String>().as_bytes(),
            );
        }
        let cells = |row: &Value| {
            self.columns.iter().map(|name| cell(row, name, self.style)).collect::<Vec<_>>()
        };
        let mut lines: Vec<_> = rows.iter().map(cells).collect();
        let mut most = STREAMED_WIDTH_MAX;
        if self.style == Style::Aligned && self.widths.is_empty() {
            lines.insert(0, self.columns.iter().map(|name| name.to_uppercase()).collect());
            (self.widths, most) = (vec![0; self.columns.len()], usize::MAX);
        }
        for (at, width) in self.widths.iter_mut().enumerate() {
            *width = lines.iter().map(|line| line[at].width().min(most)).fold(*width, usize::max);
        }
        let mut text = String::new();
        for line in lines {
            match self.style {
                Style::Tsv => text.push_str(&line.join("\t")),
                _ => {
                    let pad = |(cell, width): (&String, &usize)| {
                        format!("{cell}{}  ", " ".repeat(width.saturating_sub(cell.width())))
                    };
                    text.push_str(
                        line.iter().zip(&self.widths).map(pad).collect::<String>().trim_end(),
                    );
                }
            }
            text.push('\n');
        }
        out.write_all(text.as_bytes())
    }
}

fn cell(row: &Value, name: &str, style: Style) -> String {
    let bytes = match &row[name] {
        Value::String(text) => text.clone().into_bytes(),
        Value::Null if row.get(format!("{name}_base64")).is_some() => {
            crate::commands::message_json::bytes_of(row, name)
        }
        Value::Null => return "-".to_owned(),
        other => return other.to_string(),
    };
    // A program must be able to tell a message's own backslash from an escape.
    let backslash =
        if style == Style::Tsv && matches!(name, "key" | "value") { r"\\" } else { r"\" };
    bytes.split(|byte| *byte == b'\\').map(printable).collect::<Vec<_>>().join(backslash)
}

/// Escapes whatever could break a row, or act as a terminal control sequence.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if c.is_control() || reorders { text.extend(c.escape_default()) } else { text.push(c) }
        }
        chunk.invalid().iter().for_each(|byte| _ = write!(text, "\\x{byte:02x}"));
    }
    text
}

/// Writes a line for the user to standard error. Unlike `eprintln!`, it allows that to be closed.
pub fn tell(line: &str) {
    _ = writeln!(io::stderr(), "{}", printable(line.as_bytes()));
}

/// Progress on standard error, shown only on a terminal.
pub fn progress(total: Option<u64>, template: &str) -> ProgressBar {
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_finish(indicatif::ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_values_backslash_is_not_an_escape() {
        assert_eq!(cell(&json!({ "value": "\t\\t" }), "value", Style::Tsv), r"\t\\t");
    }

    #[test]
    fn text_cannot_break_a_table() {
        let rows =
            [json!({"a": "注文\t\u{1b}[2J", "b": 1}), json!({"a_base64": "/w==", "b": null})];
        let written = |style| {
            let mut out = Vec::new();
            Table::new(style, &["a", "b"]).write(&mut out, &rows).unwrap();
            String::from_utf8(out).unwrap()
        };
        assert_eq!(written(Style::Tsv), "注文\\t\\u{1b}[2J\t1\n\\xff\t-\n");
        assert_eq!(
            written(Style::Aligned),
            "A                B\n注文\\t\\u{1b}[2J  1\n\\xff             -\n"
        );
    }
}
