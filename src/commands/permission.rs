//! The grant that each command takes on its topic. Who may use a group is checked where its owner
//! is known: by the controller, or in a listing.

use mortarmq_shards::model::{Denied, Grant, Principal};

use super::grammar::{Command, ReadPage, SeekGroup};

pub fn check(command: &Command, topic: Option<&str>, principal: &Principal) -> Result<(), Denied> {
    let on_topic = |grant| match topic {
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
        | Command::GroupsRules(_)
        | Command::ExplainGroup { .. }
        | Command::ExplainMessage { .. } => on_topic(Grant::See),
        // A redrive has to list its letters first. `peek.rs` then leaves out what was published.
        Command::Peek(ReadPage { omit_values: true, .. })
        | Command::DlqList(ReadPage { omit_values: true, .. })
        | Command::GroupsSeek(SeekGroup { dry_run: true, .. }) => or_admin(Grant::Consume),
        Command::Peek(_) | Command::DlqList(_) | Command::ScheduledList(_) => {
            on_topic(Grant::Consume)
        }
        Command::ScheduledCancel { .. } => or_admin(Grant::Publish),
        Command::TopicsCreate { .. }
        | Command::TopicsDelete { .. }
        | Command::TopicsPurge { .. }
        | Command::TopicsSalvage { .. }
        | Command::TopicsConfigure(_)
        | Command::GroupsCreate(_)
        | Command::GroupsDelete(_)
        | Command::GroupsPause(_)
        | Command::GroupsResume(_)
        | Command::GroupsConfigure(_)
        | Command::GroupsSeek(_)
        | Command::DlqRedrive { .. } => on_topic(Grant::Admin),
        Command::LeaderTransfer { .. }
        | Command::ClusterStatus {}
        | Command::ClusterUpgrade {}
        | Command::ClusterAdd { .. }
        | Command::ClusterRemove { .. }
        | Command::ClusterSetAddress { .. }
        | Command::ClusterSafeToStop { .. }
        | Command::ClusterConfigure(_)
        | Command::ConnectionsList {} => principal.check_all(Grant::Admin),
        // A backup holds every message.
        Command::BackupBegin {}
        | Command::BackupImage { .. }
        | Command::BackupState { .. }
        | Command::BackupRead { .. }
        | Command::BackupEnd { .. } => {
            principal.check_all(Grant::Admin).and(principal.check_all(Grant::Consume))
        }
    }
}
