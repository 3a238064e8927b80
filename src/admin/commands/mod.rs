//! The JSON commands of the ADMIN op, one for each CLI verb.
//!
//! Nothing here waits. A command that needs the admin core hands the connection a request to send,
//! and is resumed with the answer.

mod explain;
mod grammar;
mod listing;
mod peek;
mod repair;
mod replies;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::mail::{AdminAnswer, AdminRequest, Outline, Query, QueryAnswer};
use mortarmq_shards::model::report::Filter;
use mortarmq_shards::model::{Health, Limit, Refusal, Role, RulesChange, Start};

use self::grammar::{Command, End};
pub use self::listing::Listing;
use self::listing::{View, survey};
use crate::access::{Grant, Token};
use crate::server::Addresses;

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
pub enum Step {
    /// Send this JSON object as the result.
    Reply(Vec<u8>),
    /// Ask the admin core, and give its answer to [`Pending::resume`].
    Ask(AdminRequest, Pending),
    /// Get a report, and run the listing on it where that yields to the message path.
    List(Filter, Listing),
}

/// Where each node is reached.
type Directory = Arc<BTreeMap<u64, Addresses>>;

type Outcome = Result<Step, Rejected>;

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

/// A command that waits for the admin core.
pub struct Pending(Box<dyn FnOnce(AdminAnswer) -> Outcome>);

impl Pending {
    /// Goes on with the admin core's answer.
    pub fn resume(self, answer: Result<AdminAnswer, Refusal>) -> Outcome {
        self.0(answer?)
    }
}

/// Asks the admin core, and goes on with an answer of the one kind that the request can get.
macro_rules! ask {
    ($request:expr, $answer:pat => $then:expr) => {
        Ok(Step::Ask(
            $request,
            Pending(Box::new(move |answer| match answer {
                $answer => $then,
                _ => Err(mismatch()),
            })),
        ))
    };
}
use ask;

fn mismatch() -> Rejected {
    Rejected::invalid(
        ErrorCode::INTERNAL,
        "an answer does not fit its question; report this as a bug",
    )
}

/// Reads a command, and answers it if that takes no other core.
pub fn begin(json: &[u8], node: &NodeFacts, addresses: &Directory, token: Arc<Token>) -> Outcome {
    let command = grammar::parse(json)?;
    match (&command, node.health.role, node.health.leader_id) {
        (Command::LeaderGet {}, ..) => return replies::leader(&node.health),
        (Command::BrokerStatus {}, ..) => return replies::status(node),
        // The admin core decides, since the leader may run a release that lacks these.
        (Command::ClusterStatus {} | Command::ClusterUpgrade {}, ..) => {}
        (_, Role::Follower, Some(leader)) => return Err(Refusal::NotLeader(leader).into()),
        _ => {}
    }
    if let Some((grant, topic)) = command.grant() {
        let reads_as_admin = grant == Grant::Consume && token.allows(Grant::Admin, topic);
        let checked = if reads_as_admin { Ok(()) } else { token.check(grant, topic) };
        checked.map_err(|message| Rejected::invalid(ErrorCode::NOT_PERMITTED, message))?;
    }
    dispatch(command, *node, addresses.clone(), token)
}

fn dispatch(command: Command, node: NodeFacts, addresses: Directory, token: Arc<Token>) -> Outcome {
    use AdminAnswer as A;
    use AdminRequest as R;
    let configure = |topic, group, change| {
        let request = R::ConfigureGroup(topic, group, change);
        ask!(request, A::Rules(rules) => replies::reply(&rules))
    };
    let pause = |paused| RulesChange { paused: Some(paused), ..RulesChange::default() };
    match command {
        Command::LeaderGet {} | Command::BrokerStatus {} => {
            unreachable!("every node answers these itself")
        }
        Command::LeaderTransfer { node_id } => {
            ask!(R::Transfer(node_id), A::Leader(id) => replies::number("leader_id", id))
        }
        Command::ClusterStatus {} => {
            ask!(R::ClusterStatus, A::Cluster(status) => replies::cluster(&status, &addresses))
        }
        Command::ClusterUpgrade {} => {
            ask!(R::Upgrade, A::Level(level) => replies::number("level", level.0.into()))
        }
        Command::TopicsCreate { topic, partitions } => {
            let partitions = u16::try_from(partitions.unwrap_or(0))
                .map_err(|_| Refusal::Quota(Limit::TopicPartitions))?;
            let request = R::Declare { name: topic, partitions };
            ask!(request, A::Topic { route, existed } => replies::created(&route, existed))
        }
        Command::TopicsDelete { topic } => {
            ask!(R::DeleteTopic(topic), A::Topic { .. } => replies::deleted())
        }
        Command::TopicsPurge { topic } => {
            ask!(R::Purge(topic), A::Count(count) => replies::number("purged", count))
        }
        Command::TopicsSalvage { topic } => {
            ask!(R::Salvage(topic), A::Count(count) => replies::number("given_up", count))
        }
        Command::TopicsConfigure(configure) => {
            let change = configure.change()?;
            let request = R::ConfigureTopic(configure.topic, change);
            ask!(request, A::Limits(limits) => replies::reply(&limits))
        }
        Command::TopicsList {} => survey(None, None, token, replies::topics),
        Command::GroupsCreate { group, topic, from } => {
            let start = if from == Some(End::Latest) { Start::Latest } else { Start::Earliest };
            ask!(R::CreateGroup(topic, group, start), A::Group { existed } => {
                replies::group_created(existed)
            })
        }
        Command::GroupsList { topic } => survey(topic, None, token, replies::groups),
        Command::GroupsDescribe { group, topic } => {
            survey(topic, Some(group), token, replies::assignment)
        }
        Command::GroupsDelete { group, topic } => {
            ask!(R::DeleteGroup { topic, group }, A::Done => replies::deleted())
        }
        Command::GroupsRules { group, topic } => configure(topic, group, RulesChange::default()),
        Command::GroupsPause { group, topic } => configure(topic, group, pause(true)),
        Command::GroupsResume { group, topic } => configure(topic, group, pause(false)),
        Command::GroupsConfigure(rules) => {
            configure(rules.topic.clone(), rules.group.clone(), rules.change()?)
        }
        Command::GroupsSeek(seek) => {
            outline(seek.topic.clone(), |outline| repair::seek(seek, outline))
        }
        Command::Top {} => {
            survey(None, None, token, async move |view: &View| replies::top(view, &node).await)
        }
        Command::Peek(peek) => outline(peek.topic.clone(), |outline| peek::page(peek, &outline)),
        Command::DlqList(peek) => {
            outline(format!("{}.dlq", peek.topic), |outline| peek::page(peek, &outline))
        }
        Command::DlqRedrive(redrive) => {
            outline(redrive.topic.clone(), |outline| repair::redrive(redrive, &outline))
        }
        Command::ExplainGroup { topic, group } => {
            survey(Some(topic), group, token, explain::groups)
        }
        Command::ExplainMessage { topic, partition, sequence } => {
            outline(topic, move |outline| explain::message(outline, partition, sequence))
        }
    }
}

fn outline(topic: String, then: impl FnOnce(Outline) -> Outcome + 'static) -> Outcome {
    ask!(AdminRequest::Outline(topic), AdminAnswer::Outline(outline) => then(outline))
}

/// Puts a query to each of some partitions.
fn query(
    outline: &Outline,
    queries: impl IntoIterator<Item = (u16, Query)>,
    then: impl FnOnce(Vec<QueryAnswer>) -> Outcome + 'static,
) -> Outcome {
    let address = |(number, query): (u16, _)| match usize::from(number) < outline.route.shards.len()
    {
        true => Ok((outline.route.topic.partition(number), query)),
        false => Err(Refusal::UnknownPartition),
    };
    let queries = queries.into_iter().map(address).collect::<Result<_, _>>()?;
    ask!(AdminRequest::Query(queries), AdminAnswer::QueryAnswers(findings) => then(findings))
}
