//! `groups create`, and the commands that show or change a group's rules and its owner.

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::groups::OwnerRequest;
use mortarmq_shards::model::RequestError;
use mortarmq_shards::partition::deliver::{GroupKind, GroupRules, RulesChange, Start};

use super::grammar::{ConfigureGroup, CreateGroup, End};
use super::query::{ask, mismatch};
use super::rejected::{Outcome, Rejected};
use super::{keys, replies};
use crate::auth::check_name;
use crate::listener::Port;
use crate::observe::stats;

/// An empty name is none.
fn owner(name: Option<String>) -> Result<Option<String>, Rejected> {
    check_name(name.as_deref().unwrap_or_default()).map_err(|problem| {
        Rejected::invalid(ErrorCode::INVALID_REQUEST, format!("owner: {problem}"))
    })?;
    Ok(name.filter(|name| !name.is_empty()))
}

pub async fn create(port: &Port, command: CreateGroup) -> Outcome {
    let CreateGroup { topic, group, from, owner: name, kafka } = command;
    let start = match (from, kafka) {
        (Some(End::Latest), true) => {
            let message = "a Kafka group starts where its clients say; leave out `from`";
            return Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message));
        }
        (_, true) => None,
        (Some(End::Latest), false) => Some(Start::Latest),
        (_, false) => Some(Start::Earliest),
    };
    let request =
        AdminRequest::Owner(OwnerRequest::Create { topic, group, start, owner: owner(name)? });
    ask!(port, request, AdminAnswer::Group { existed } => replies::group_created(existed))
}

pub async fn change_rules(
    port: &Port,
    topic: String,
    group: String,
    change: RulesChange,
) -> Outcome {
    let request = AdminRequest::ConfigureGroup(topic, group, change);
    ask!(port, request, AdminAnswer::Rules(rules) => replies::reply(&stats::rules(&rules)))
}

/// The owner changes last, since whoever gives a group away may be unable to change it afterwards.
pub async fn configure(port: &Port, command: ConfigureGroup) -> Outcome {
    let (change, sets_rules) = (command.change()?, command.sets_rules());
    let ConfigureGroup { topic, group, owner: name, .. } = command;
    let new_owner = name.map(owner).transpose()?;
    let inspected = match change.ordered {
        Some(true) => Some(keys::inspect(port, &topic).await?),
        _ => None,
    };
    let request = AdminRequest::ConfigureGroup(topic.clone(), group.clone(), change);
    let mut reply = stats::rules(&match port.ask(request).await {
        Ok(AdminAnswer::Rules(rules)) => rules,
        // A Kafka group that has not committed yet has an owner, though no topic has it.
        Err(RequestError::UnknownGroup) if new_owner.is_some() && !sets_rules => {
            GroupRules::of(GroupKind::Kafka)
        }
        Err(error) => return Err(error.into()),
        Ok(_) => return Err(mismatch()),
    });
    if let Some(name) = new_owner {
        reply["owner"] = name.clone().into();
        port.ask(AdminRequest::Owner(OwnerRequest::Set(topic, group, name))).await?;
    }
    match inspected {
        Some(inspected) => inspected.finish(port, None, reply).await,
        None => replies::reply(&reply),
    }
}
