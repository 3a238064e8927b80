//! Checks who may run a command and where, and runs it.

use mortarmq_shards::FORMAT;
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::cluster::{BackupRequest, Order};
use mortarmq_shards::model::ShardId;
use mortarmq_shards::partition::deliver::RulesChange;
use serde_json::json;

use super::flags::GroupRef;
use super::grammar::{self, Command};
use super::listing::{ReportView, list};
use super::query::ask;
use super::rejected::Outcome;
use super::replies::reply;
use super::{
    backup, cluster, explain, groups, peek, permission, replay, replies, scheduled, topics,
};
use crate::listener::Port;

pub async fn run(port: &Port, json: &[u8]) -> Outcome {
    let (command, topic) = grammar::parse(json)?;
    permission::check(&command, topic.as_deref(), &port.token().principal)?;
    dispatch(port, command).await
}

async fn dispatch(port: &Port, command: Command) -> Outcome {
    use AdminAnswer as A;
    use AdminRequest as R;
    let node = port.shared.facts(port.health.get(), port.now_ms.get() / 1000);
    let pause = |paused| RulesChange { paused: Some(paused), ..RulesChange::default() };
    let deleted = || reply(&json!({ "result": "deleted" }));
    match command {
        Command::LeaderGet {} => replies::leader(&node, &port.shared.addresses, &port.map.borrow()),
        Command::BrokerStatus {} => replies::status(&node),
        Command::ConnectionsList {} => replies::connections(&port.shared.connections.list()),
        Command::LeaderTransfer { node_id } => {
            ask!(port, R::Transfer(node_id), A::Leader(id) => reply(&json!({ "leader_id": id })))
        }
        Command::ClusterStatus {} => cluster::describe(port, R::ClusterStatus).await,
        Command::ClusterAdd { node_id, peer, client, zone } => {
            let order = cluster::addition(node_id, &peer, &client, zone)?;
            cluster::describe(port, R::Order(node_id, order)).await
        }
        Command::ClusterRemove { node_id } => {
            cluster::describe(port, R::Order(node_id, Order::Remove)).await
        }
        Command::ClusterSetAddress { node_id, peer, client } => {
            let order = cluster::new_addresses(peer.as_deref(), client.as_deref())?;
            cluster::describe(port, R::Order(node_id, order)).await
        }
        Command::ClusterConfigure(settings) => cluster::configure(port, settings).await,
        Command::ClusterSafeToStop { node_id } => cluster::safe_to_stop(port, node_id).await,
        Command::ClusterUpgrade {} => reply(&json!({ "level": FORMAT })),
        Command::BackupBegin {} => backup::step(port, BackupRequest::Begin).await,
        Command::BackupImage { cut, from } => {
            backup::step(port, BackupRequest::ClusterSnapshot(cut, from)).await
        }
        Command::BackupState { cut, shard, from } => {
            backup::step(port, BackupRequest::State(cut, ShardId(shard), from)).await
        }
        Command::BackupRead { cut, shard, ranges, bytes } => {
            backup::step(port, backup::read(cut, shard, ranges, bytes)).await
        }
        Command::BackupEnd { cut } => backup::step(port, BackupRequest::End(cut)).await,
        Command::TopicsRoutes { topic } => cluster::routes(port, topic).await,
        Command::TopicsCreate { topic, partitions } => {
            topics::create(port, topic, partitions).await
        }
        Command::TopicsDelete { topic } => {
            ask!(port, R::DeleteTopic(topic), A::Topic { .. } => deleted())
        }
        Command::TopicsPurge { topic, unread } => topics::purge(port, topic, unread).await,
        Command::TopicsSalvage { topic } => {
            ask!(port, R::Salvage(topic), A::Count(count) => reply(&json!({ "given_up": count })))
        }
        Command::TopicsConfigure(configure) => topics::configure(port, configure).await,
        Command::TopicsDescribe { topic } => list(port, Some(topic), None, replies::topic).await,
        Command::TopicsList {} => list(port, None, None, replies::topics).await,
        Command::GroupsCreate(create) => groups::create(port, create).await,
        Command::GroupsList { topic } => list(port, topic, None, replies::groups).await,
        Command::GroupsDescribe { group, topic } => {
            list(port, topic, Some(group), replies::assignment).await
        }
        Command::GroupsDelete(GroupRef { group, topic }) => {
            ask!(port, R::DeleteGroup { topic, group }, A::Done => deleted())
        }
        Command::GroupsRules(group) => groups::rules(port, group).await,
        Command::GroupsPause(group) => groups::change_rules(port, group, pause(true)).await,
        Command::GroupsResume(group) => groups::change_rules(port, group, pause(false)).await,
        Command::GroupsConfigure(configure) => groups::configure(port, configure).await,
        Command::GroupsSeek(seek) => replay::seek(port, seek).await,
        Command::Top {} => {
            list(port, None, None, async move |view: &ReportView| replies::top(view, &node).await)
                .await
        }
        Command::Peek(page) | Command::DlqList(page) => peek::page(port, &page).await,
        Command::DlqRedrive { topic, partition, sequences } => {
            replay::redrive(port, &topic, partition, sequences).await
        }
        Command::ScheduledList(list) => scheduled::list(port, list).await,
        Command::ScheduledCancel { topic, key, key_base64 } => {
            scheduled::cancel(port, &topic, grammar::key(&key, &key_base64)?).await
        }
        Command::ExplainGroup { topic, group } => {
            list(port, Some(topic), group, explain::groups).await
        }
        Command::ExplainMessage { topic, partition, sequence } => {
            explain::message(port, &topic, partition, sequence).await
        }
    }
}
