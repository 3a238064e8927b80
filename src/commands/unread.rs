//! What an operator is told of the messages that every group has started after.

use mortarmq_shards::reports::TopicReport;

/// A name as a shell has to be given it.
pub fn shell_word(name: &str) -> String {
    match name.chars().all(|letter| letter.is_alphanumeric() || "._-".contains(letter)) {
        true => name.to_owned(),
        false => format!("'{}'", name.replace('\'', r"'\''")),
    }
}

/// Tells an operator how to read the unread messages, or give them up.
pub fn unread_advice(topic: &str) -> String {
    format!(
        "start a group at earliest to read them, or give them up with `mortarmq topics purge {} --unread`",
        shell_word(topic)
    )
}

pub fn notice(topic: &TopicReport) -> Option<String> {
    let TopicReport { name, unread, .. } = topic;
    (*unread > 0).then(|| {
        format!("{unread} message(s) are waiting for their first reader; {}", unread_advice(name))
    })
}
