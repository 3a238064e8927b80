//! `groups create`, and the commands that show or change a group's rules and its owner.

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::messages::{AdminAnswer, AdminRequest, OwnerRequest};
use mortarmq_shards::model::{GroupRules, RequestError, RulesChange, Start};
use serde_json::Value;

use super::grammar::{ConfigureGroup, CreateGroup, End};
use super::rejected::Rejected;
use super::step::{Outcome, Pending, Step, ask, mismatch};
use super::{keys, replies};
use crate::auth::check_name;
use crate::observe::stats;

/// An empty name is none.
fn owner(name: Option<String>) -> Result<Option<String>, Rejected> {
    check_name(name.as_deref().unwrap_or_default()).map_err(|problem| {
        Rejected::invalid(ErrorCode::INVALID_REQUEST, format!("owner: {problem}"))
    })?;
    Ok(name.filter(|name| !name.is_empty()))
}

pub fn create(CreateGroup { topic, group, from, owner: name, kafka }: CreateGroup) -> Outcome {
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
    ask!(request, AdminAnswer::Group { existed } => replies::group_created(existed))
}

pub fn change_rules(topic: String, group: String, change: RulesChange) -> Outcome {
    let request = AdminRequest::ConfigureGroup(topic, group, change);
    ask!(request, AdminAnswer::Rules(rules) => replies::reply(&stats::rules(&rules)))
}

pub fn configure(command: ConfigureGroup) -> Outcome {
    let change = command.change()?;
    if change.ordered != Some(true) {
        return apply(command, change, |reply| replies::reply(&reply));
    }
    keys::inspect(command.topic.clone(), move |inspected| {
        apply(command, change, |reply| inspected.finish(None, reply))
    })
}

/// The owner changes last, since whoever gives a group away may be unable to change it afterwards.
fn apply(
    command: ConfigureGroup,
    change: RulesChange,
    answer: impl FnOnce(Value) -> Outcome + 'static,
) -> Outcome {
    let sets_rules = command.sets_rules();
    let ConfigureGroup { topic, group, owner: given, .. } = command;
    let request = AdminRequest::ConfigureGroup(topic.clone(), group.clone(), change);
    let Some(name) = given else {
        return ask!(request, AdminAnswer::Rules(rules) => answer(stats::rules(&rules)));
    };
    let name = owner(name)?;
    let hand_over = move |rules: GroupRules| {
        let mut reply = stats::rules(&rules);
        reply["owner"] = name.clone().into();
        let request = AdminRequest::Owner(OwnerRequest::Set(topic, group, name));
        ask!(request, AdminAnswer::Done => answer(reply))
    };
    Ok(Step::Ask(
        request,
        Pending::on_any(move |answer| match answer {
            Ok(AdminAnswer::Rules(rules)) => hand_over(rules),
            // A Kafka group that has not committed yet has an owner, though no topic has it.
            Err(RequestError::UnknownGroup) if !sets_rules => {
                hand_over(GroupRules { kafka: true, ..GroupRules::default() })
            }
            Err(error) => Err(error.into()),
            Ok(_) => Err(mismatch()),
        }),
    ))
}
