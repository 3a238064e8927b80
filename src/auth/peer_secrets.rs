//! Reads the secrets out of the text of `peer_secret_file`.

/// The secrets that a node accepts, the one that it prefers first.
///
/// Two lines are two secrets, for a rotation. The whole text always counts as a secret too: that is
/// how the first release reads it, and how a long secret that was wrapped must be read.
pub fn parse(text: &str) -> Vec<&str> {
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    match lines[..] {
        [] => Vec::new(),
        // The short tail of a wrapped secret would be easy to guess.
        [first, tail] if first.len() >= 60 && tail.len() < 16 => vec![text.trim()],
        [first, second] => vec![first, second, text.trim()],
        _ => vec![text.trim()],
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn two_lines_are_two_secrets_unless_one_was_wrapped() {
        assert_eq!(parse(" one \n"), ["one"]);
        assert_eq!(parse("new\n\nold\n"), ["new", "old", "new\n\nold"]);
        assert_eq!(parse("a\nb\nc"), ["a\nb\nc"]);
        let wrapped = format!("{}\nQg==", "A".repeat(64));
        assert_eq!(parse(&wrapped), [wrapped.as_str()]);
        assert!(parse(" \n").is_empty());
    }
}
