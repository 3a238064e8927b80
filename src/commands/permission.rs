//! The grant that each command takes on its topic. Who may use a group is checked where its owner
//! is known: by the controller, or in a listing.

use mortarmq_shards::model::{Denied, Grant, Principal};

use super::grammar::{Command, Peek, SeekGroup};

pub fn check(command: &Command, principal: &Principal) -> Result<(), Denied> {
    let dlq = match command {
        Command::DlqList(Peek { topic, .. }) => Some(format!("{topic}.dlq")),
        _ => None,
    };
    let on_topic = |grant| match dlq.as_deref().or(command.topic()) {
        Some(topic) => principal.check(grant, topic),
        None => principal.check_all(grant),
    };
    let or_admin = |grant| on_topic(Grant::Admin).or_else(|_| on_topic(grant));
    match command {
        // These name nothing, or list only what the principal may see.
        Command::LeaderGet {}
        | Command::BrokerStatus {}
        | Command::Top {}
        | Command::TopicsList {}
        | Command::GroupsList { topic: None }
        | Command::GroupsDescribe { topic: None, .. } => Ok(()),
        Command::TopicsDescribe { .. }
        | Command::TopicsRoutes { .. }
        | Command::GroupsList { .. }
        | Command::GroupsDescribe { .. }
        | Command::GroupsRules { .. }
        | Command::ExplainGroup { .. }
        | Command::ExplainMessage { .. } => on_topic(Grant::See),
        // A redrive has to list its letters first. `peek.rs` then leaves out what was published.
        Command::Peek(Peek { omit_values: true, .. })
        | Command::DlqList(Peek { omit_values: true, .. })
        | Command::GroupsSeek(SeekGroup { dry_run: true, .. }) => or_admin(Grant::Consume),
        Command::Peek(_) | Command::DlqList(_) | Command::ScheduledList(_) => {
            on_topic(Grant::Consume)
        }
        Command::ScheduledCancel { .. } => or_admin(Grant::Publish),
        // A backup holds every message.
        Command::BackupBegin {}
        | Command::BackupImage { .. }
        | Command::BackupRead { .. }
        | Command::BackupEnd { .. } => on_topic(Grant::Admin).and(on_topic(Grant::Consume)),
        _ => on_topic(Grant::Admin),
    }
}
