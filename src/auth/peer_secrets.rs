//! Reads the secrets out of the text of `peer_secret_file`.

/// What editors and web pages leave in a text without showing it, besides white space.
const INVISIBLE: [char; 2] = ['\u{feff}', '\u{200b}'];

/// A line that is neither blank nor a comment.
struct Line<'a> {
    number: usize,
    text: &'a str,
    is_quoted: bool,
}

/// The secrets that a node accepts, the one that it prefers first. The error never quotes the file.
///
/// Two lines are two secrets, for a rotation. All the lines together always count as a secret too,
/// since a long secret may have been wrapped.
pub fn parse(text: &str) -> Result<Vec<String>, String> {
    let lines: Vec<_> = (1..).zip(text.lines()).filter_map(Line::read).collect();
    let whole = lines.iter().map(|line| line.text).collect::<Vec<_>>().join("\n");
    match &lines[..] {
        [] => Err("the file is empty, or holds only comments; put a long random secret in it, in \
                   quotes if it starts with #"
            .to_owned()),
        // The short tail of a wrapped secret would be easy to guess.
        [first, tail] if first.text.len() >= 60 && tail.text.len() < 16 => Ok(vec![whole]),
        [first, second] => match lines.iter().find(|line| line.looks_like_a_note()) {
            Some(note) => Err(format!(
                "line {} reads like a note, but would be a secret of its own; start it with # if \
                 it is a note, or put it in quotes if it is a secret",
                note.number
            )),
            None => Ok(vec![first.text.to_owned(), second.text.to_owned(), whole]),
        },
        _ => Ok(vec![whole]),
    }
}

impl<'a> Line<'a> {
    fn read((number, line): (usize, &'a str)) -> Option<Self> {
        let line =
            line.trim_matches(|letter: char| letter.is_whitespace() || INVISIBLE.contains(&letter));
        if is_comment(line) {
            return None;
        }
        let quoted = ['"', '\''].into_iter().find_map(|quote| {
            let (text, rest) = line.strip_prefix(quote)?.split_once(quote)?;
            (rest.is_empty() || is_comment(rest.trim_start())).then_some(text)
        });
        let text = quoted.unwrap_or_else(|| before_comment(line));
        (!text.is_empty()).then_some(Self { number, text, is_quoted: quoted.is_some() })
    }

    /// Whoever guessed a heading or a rule of dashes could pass for a node.
    fn looks_like_a_note(&self) -> bool {
        !self.is_quoted
            && (self.text.contains(char::is_whitespace)
                || self.text.ends_with(':')
                || self.text.starts_with('[') && self.text.ends_with(']')
                || !self.text.contains(char::is_alphanumeric))
    }
}

/// A random secret can start with the marks of other languages too, but it has no spaces.
fn is_comment(line: &str) -> bool {
    line.starts_with('#')
        || [";", "//", "--"].iter().any(|mark| line.starts_with(mark))
            && line.contains(char::is_whitespace)
}

/// A `#` that touches a word may be part of a passphrase, which must not be cut short.
fn before_comment(line: &str) -> &str {
    let stands_alone = |at: &usize| {
        line[..*at].ends_with(char::is_whitespace)
            && line[at + 1..].chars().next().is_none_or(char::is_whitespace)
    };
    let start = line.match_indices('#').map(|(at, _)| at).find(stands_alone);
    line[..start.unwrap_or(line.len())].trim_end()
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn two_lines_are_two_secrets_unless_one_was_wrapped() {
        assert_eq!(parse("new\n\nold\n").unwrap(), ["new", "old", "new\nold"]);
        assert_eq!(parse("'a b'\n\"#c\"").unwrap(), ["a b", "#c", "a b\n#c"]);
        assert_eq!(parse("a\nb\nc").unwrap(), ["a\nb\nc"]);
        let wrapped = format!("{}\nQg==", "A".repeat(64));
        assert_eq!(parse(&wrapped).unwrap(), [wrapped.as_str()]);
    }

    #[test]
    fn nothing_around_a_secret_is_a_secret() {
        for text in [
            " s3cret \n",
            "# the shop's cluster\ns3cret\n",
            "#shop\n\n\ts3cret\n  # until May\n",
            "\u{feff}# shop\n\u{feff}s3cret\u{a0}\u{200b}\n",
            "; the shop\n// the shop\n-- the shop\ns3cret",
            "s3cret  # since May",
            "\"s3cret\" # since May",
        ] {
            assert_eq!(parse(text).unwrap(), ["s3cret"], "{text:?}");
        }
        for secret in ["//8Qz+", "--8Qz_", "a#b", "correct #horse battery", "'tis a secret"] {
            assert_eq!(parse(secret).unwrap(), [secret]);
        }
    }

    #[test]
    fn a_file_with_no_secret_or_with_a_bare_note_is_refused() {
        for text in [" \n", "# shop\n", "\"\"\n"] {
            assert!(parse(text).unwrap_err().contains("only comments"));
        }
        for note in ["the shop's cluster", "shop:", "[shop]", "=====", "//"] {
            let error = parse(&format!("\n{note}\ns3cret\n")).unwrap_err();
            assert!(error.starts_with("line 2 ") && !error.contains(note), "{error}");
        }
    }
}
