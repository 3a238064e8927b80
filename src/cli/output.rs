//! Tables: aligned on a terminal, bare TSV in a pipe, and JSON on request.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use super::admin::texts;
use super::failure::Outcome;
use crate::commands::message_json::bytes_of;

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
    pub fn print(self, answer: &Value, rows: &[Value], columns: &[&str]) -> Outcome {
        let rows = if self == Self::Json { std::slice::from_ref(answer) } else { rows };
        Table::new(self, columns).print(rows)
    }

    pub fn print_row(self, row: &Value, columns: &[&str]) -> Outcome {
        self.print(row, std::slice::from_ref(row), columns)
    }

    /// A pipe keeps the columns that scripts know, so only a terminal gets the `extra` ones.
    pub fn columns<'a>(self, known: &[&'a str], extra: &[&'a str]) -> Vec<&'a str> {
        [known, if self == Self::Aligned { extra } else { &[] }].concat()
    }
}

/// A table that may be written a few rows at a time. For JSON, each row is a line.
pub struct Table<'a> {
    style: Style,
    columns: &'a [&'a str],
    /// Empty until an aligned table has had its heading.
    widths: Vec<usize>,
}

impl<'a> Table<'a> {
    pub fn new(style: Style, columns: &'a [&'a str]) -> Self {
        Self { style, columns, widths: Vec::new() }
    }

    pub fn print(&mut self, rows: &[Value]) -> Outcome {
        let text: String = self.lines(rows).into_iter().map(|line| line + "\n").collect();
        Ok(io::stdout().write_all(text.as_bytes())?)
    }

    pub fn lines(&mut self, rows: &[Value]) -> Vec<String> {
        let Self { style, columns, .. } = *self;
        let cells = |row| Vec::from_iter(columns.iter().map(|name| cell(row, name, style)));
        match style {
            Style::Json => rows.iter().map(Value::to_string).collect(),
            Style::Tsv => rows.iter().map(|row| cells(row).join("\t")).collect(),
            Style::Aligned => self.align(rows.iter().map(cells).collect()),
        }
    }

    fn align(&mut self, mut lines: Vec<Vec<String>>) -> Vec<String> {
        let mut most = STREAMED_WIDTH_MAX;
        if self.widths.is_empty() {
            lines.insert(0, self.columns.iter().map(|name| name.to_uppercase()).collect());
            (self.widths, most) = (vec![0; self.columns.len()], usize::MAX);
        }
        for (at, width) in self.widths.iter_mut().enumerate() {
            *width = lines.iter().map(|line| line[at].width().min(most)).fold(*width, usize::max);
        }
        let pad = |(cell, width): (&String, &usize)| {
            format!("{cell}{}  ", " ".repeat(width.saturating_sub(cell.width())))
        };
        let join = |line: &Vec<_>| line.iter().zip(&self.widths).map(pad).collect::<String>();
        lines.iter().map(|line| join(line).trim_end().to_owned()).collect()
    }
}

fn cell(row: &Value, name: &str, style: Style) -> String {
    let bytes = match &row[name] {
        Value::String(text) => text.clone().into_bytes(),
        Value::Null if row.get(format!("{name}_base64")).is_some() => bytes_of(row, name),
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

/// Passes on the `warnings` of a broker's reply.
pub fn tell_warnings(prefix: &str, reply: &Value) {
    texts(&reply["warnings"]).for_each(|warning| tell(&format!("{prefix}: {warning}")));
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
        let lines = |style| Table::new(style, &["a", "b"]).lines(&rows);
        assert_eq!(lines(Style::Tsv), ["注文\\t\\u{1b}[2J\t1", "\\xff\t-"]);
        assert_eq!(
            lines(Style::Aligned),
            ["A                B", "注文\\t\\u{1b}[2J  1", "\\xff             -"]
        );
    }
}
