//! Prometheus's text format.

use std::fmt::Write;

use super::chunks::Chunks;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Writes the two lines that open a family.
pub fn describe(text: &mut Chunks, name: &str, kind: &str, help: &str) {
    _ = writeln!(text, "# HELP {name} {}\n# TYPE {name} {kind}", escape(help));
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
