//! The JSON commands of the ADMIN op, one for each CLI verb.
//!
//! Nothing here waits. A command that needs the admin core hands the connection a request to send,
//! and is resumed with the answer.

mod replies;
#[cfg(test)]
mod tests;

use mortarmq::protocol::{ErrorCode, NameError, validate_group, validate_lookup, validate_topic};
use mortarmq_shards::health::{Health, Role};
use mortarmq_shards::mail::{AdminAnswer, AdminRequest, Limit, Refusal};
use mortarmq_shards::report::Filter;
use serde::Deserialize;

/// Room for two names of the greatest length, even with every byte escaped.
const REQUEST_MAX_BYTES: usize = 16 << 10;

/// What a node can say of itself without asking another core.
#[derive(Clone, Copy, Debug)]
pub struct NodeFacts {
    /// This node.
    pub node_id: u64,
    /// The time since the process started.
    pub uptime_s: u64,
    /// Open client connections.
    pub connections: u64,
    /// The tier and the leader.
    pub health: Health,
}

/// What the connection does next for a command.
#[derive(Debug)]
pub enum Step {
    /// Send this JSON object as the result.
    Reply(Vec<u8>),
    /// Ask the admin core, and give its answer to [`Pending::resume`].
    Ask(AdminRequest, Pending),
}

/// Why a command gets an ERR.
#[derive(Debug, PartialEq, Eq)]
pub enum Rejected {
    /// The node refuses it.
    Refused(Refusal),
    /// It cannot be carried out as it stands.
    Invalid {
        /// The protocol's error number.
        code: u16,
        /// The cause and what to do next.
        message: String,
    },
}

impl From<Refusal> for Rejected {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl Rejected {
    fn invalid(code: ErrorCode, message: impl Into<String>) -> Self {
        Self::Invalid { code: code.0, message: message.into() }
    }
}

#[derive(Debug, Deserialize)]
#[serde(tag = "command", deny_unknown_fields)]
enum Command {
    #[serde(rename = "topics create")]
    TopicsCreate { topic: String, partitions: Option<u64> },
    #[serde(rename = "topics delete")]
    TopicsDelete { topic: String },
    #[serde(rename = "topics purge")]
    TopicsPurge { topic: String },
    #[serde(rename = "topics list")]
    TopicsList {},
    #[serde(rename = "groups list")]
    GroupsList { topic: Option<String> },
    #[serde(rename = "groups describe")]
    GroupsDescribe { group: String, topic: Option<String> },
    #[serde(rename = "groups delete")]
    GroupsDelete { group: String, topic: String },
    #[serde(rename = "groups lease")]
    GroupsLease { group: String, topic: String },
    #[serde(rename = "leader get")]
    LeaderGet {},
    #[serde(rename = "broker status")]
    BrokerStatus {},
}

/// Reads a command, and answers it if that takes no other core.
pub fn begin(json: &[u8], node: &NodeFacts) -> Result<Step, Rejected> {
    let (request, awaited) = match parse(json)? {
        Command::LeaderGet {} => return replies::leader(&node.health),
        Command::BrokerStatus {} => return replies::status(node),
        Command::TopicsCreate { topic, partitions } => {
            let name = declared_name(topic)?;
            let partitions = u16::try_from(partitions.unwrap_or(0))
                .map_err(|_| Refusal::Quota(Limit::TopicPartitions))?;
            (AdminRequest::Declare { name, partitions }, Awaited::Creation)
        }
        Command::TopicsDelete { topic } => {
            (AdminRequest::DeleteTopic(declared_name(topic)?), Awaited::Deletion)
        }
        Command::TopicsPurge { topic } => (AdminRequest::Purge(topic_name(topic)?), Awaited::Purge),
        Command::TopicsList {} => (survey(None, None)?, Awaited::Topics),
        Command::GroupsList { topic } => (survey(topic, None)?, Awaited::Groups),
        Command::GroupsDescribe { group, topic } => {
            (survey(topic, Some(group))?, Awaited::Assignment)
        }
        Command::GroupsDelete { group, topic } => {
            let (topic, group) = (topic_name(topic)?, group_name(group)?);
            (AdminRequest::DeleteGroup { topic, group }, Awaited::Deletion)
        }
        Command::GroupsLease { group, topic } => {
            (survey(Some(topic), Some(group))?, Awaited::Lease)
        }
    };
    match (node.health.role, node.health.leader_id) {
        (Role::Follower, Some(leader)) => Err(Refusal::NotLeader(leader).into()),
        _ => Ok(Step::Ask(request, Pending(awaited))),
    }
}

/// A command that waits for the admin core.
#[derive(Debug)]
pub struct Pending(Awaited);

#[derive(Clone, Copy, Debug)]
enum Awaited {
    Creation,
    Deletion,
    Purge,
    Topics,
    Groups,
    Assignment,
    Lease,
}

impl Pending {
    /// Goes on with the admin core's answer.
    pub fn resume(self, answer: Result<AdminAnswer, Refusal>) -> Result<Step, Rejected> {
        match (self.0, answer?) {
            (Awaited::Creation, AdminAnswer::Topic { route, existed }) => {
                replies::created(&route, existed)
            }
            (Awaited::Deletion, AdminAnswer::Topic { .. } | AdminAnswer::Done) => {
                replies::deleted()
            }
            (Awaited::Purge, AdminAnswer::Count(count)) => replies::purged(count),
            // Such a report lists nothing, which would read as if everything had been deleted.
            (_, AdminAnswer::Report(report)) if !report.current => Err(Rejected::invalid(
                ErrorCode::BACKPRESSURE,
                "this node is still recovering; retry shortly",
            )),
            (Awaited::Topics, AdminAnswer::Report(report)) => replies::topics(&report),
            (Awaited::Groups, AdminAnswer::Report(report)) => replies::groups(&report),
            (Awaited::Assignment, AdminAnswer::Report(report)) => replies::assignment(&report),
            (Awaited::Lease, AdminAnswer::Report(report)) => replies::lease(&report),
            (awaited, _) => Err(Rejected::invalid(
                ErrorCode::INTERNAL,
                format!("the admin core's answer does not fit {awaited:?}; report this as a bug"),
            )),
        }
    }
}

fn parse(json: &[u8]) -> Result<Command, Rejected> {
    let invalid = |cause: &str| {
        // The cause can quote the request, and an ERR's message has room for 512 bytes.
        let cause = &cause[..cause.floor_char_boundary(400)];
        let fix = r#"send a JSON object such as {"command":"topics list"}"#;
        Rejected::invalid(ErrorCode::INVALID_REQUEST, format!("{cause}; {fix}"))
    };
    if json.len() > REQUEST_MAX_BYTES {
        return Err(invalid("the request is over 16 KiB"));
    }
    // Serde would also take an array, with the fields by position.
    if !json.trim_ascii_start().starts_with(b"{") {
        return Err(invalid("the request is not an object"));
    }
    serde_json::from_slice(json).map_err(|error| {
        invalid(&error.to_string().replacen("unknown variant", "unknown command", 1))
    })
}

fn survey(topic: Option<String>, group: Option<String>) -> Result<AdminRequest, Rejected> {
    Ok(AdminRequest::Survey(Filter {
        topic: topic.map(topic_name).transpose()?,
        group: group.map(group_name).transpose()?,
    }))
}

fn declared_name(name: String) -> Result<String, Rejected> {
    checked("topic", name, validate_topic)
}

/// The name of a topic or of a twin.
fn topic_name(name: String) -> Result<String, Rejected> {
    checked("topic", name, validate_lookup)
}

fn group_name(name: String) -> Result<String, Rejected> {
    checked("group", name, validate_group)
}

fn checked(
    field: &str,
    name: String,
    validate: fn(&[u8]) -> Result<&str, NameError>,
) -> Result<String, Rejected> {
    match validate(name.as_bytes()) {
        Ok(_) => Ok(name),
        Err(error) => Err(Rejected::invalid(ErrorCode::INVALID_TOPIC, format!("{field}: {error}"))),
    }
}
