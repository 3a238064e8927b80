//! Prometheus's text format.

use std::fmt::Display;
use std::io::Write;

use super::chunks::ChunkedText;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A page of families whose names all begin with `prefix`.
pub struct Exposition {
    pub text: ChunkedText,
    prefix: &'static str,
    /// The name of the family that is being written.
    family: String,
}

impl Exposition {
    pub fn new(prefix: &'static str) -> Self {
        Self { text: ChunkedText::default(), prefix, family: String::new() }
    }

    /// Begins a family. It is a counter if its name ends in `_total`, and otherwise a gauge.
    pub fn open(&mut self, name: &str, help: &str) {
        self.open_as(if name.ends_with("_total") { "counter" } else { "gauge" }, name, help);
    }

    pub fn open_as(&mut self, kind: &str, name: &str, help: &str) {
        self.family = format!("{}{name}", self.prefix);
        _ = writeln!(self.text, "# HELP {0} {1}\n# TYPE {0} {kind}", self.family, escape(help));
    }

    /// The one sample of a family that has no labels, if it has a value.
    pub fn single(&mut self, value: Option<impl Display>) {
        if let Some(value) = value {
            _ = writeln!(self.text, "{} {value}", self.family);
        }
    }

    pub fn sample(&mut self, labels: impl Display, value: impl Display) {
        self.suffixed("", labels, value);
    }

    /// A sample such as a summary's `_sum`.
    pub fn suffixed(&mut self, suffix: &str, labels: impl Display, value: impl Display) {
        _ = writeln!(self.text, "{}{suffix}{{{labels}}} {value}", self.family);
    }
}

pub fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", escape(value).replace('"', "\\\""))
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('\n', "\\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_value_cannot_break_out_of_its_label() {
        assert_eq!(super::label("topic", "a\"\\\nb"), r#"topic="a\"\\\nb""#);
    }
}
