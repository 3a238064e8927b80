//! Checks who may run a command and where, and runs it.

use mortarmq_shards::FORMAT;
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::cluster::{BackupRequest, Order};
use mortarmq_shards::model::{Limit, RequestError};
use mortarmq_shards::partition::deliver::RulesChange;

use super::grammar::{self, Command};
use super::listing::{View, list};
use super::query::ask;
use super::rejected::Outcome;
use super::{
    backup, cluster, explain, groups, peek, permission, replay, replies, scheduled, topics,
};
use crate::listener::Port;

pub async fn run(port: &Port, json: &[u8]) -> Outcome {
    let command = grammar::parse(json)?;
    permission::check(&command, &port.token().principal)?;
    dispatch(port, command).await
}

async fn dispatch(port: &Port, command: Command) -> Outcome {
    use AdminAnswer as A;
    use AdminRequest as R;
    let node = port.shared.facts(port.health.get(), port.now_ms.get() / 1000);
    let pause = |paused| RulesChange { paused: Some(paused), ..RulesChange::default() };
    match command {
        Command::LeaderGet {} => replies::leader(&node.health, &port.shared.addresses),
        Command::BrokerStatus {} => replies::status(&node),
        Command::ConnectionsList {} => replies::connections(&port.shared.connections.list()),
        Command::LeaderTransfer { node_id } => {
            ask!(port, R::Transfer(node_id), A::Leader(id) => replies::number("leader_id", id))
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
        Command::ClusterConfigure(settings) => cluster::configure(port, settings.change()?).await,
        Command::ClusterSafeToStop { node_id } => cluster::safe_to_stop(port, node_id).await,
        Command::ClusterUpgrade {} => replies::number("level", FORMAT.into()),
        Command::BackupBegin {} => backup::step(port, BackupRequest::Begin).await,
        Command::BackupImage { cut, from } => {
            backup::step(port, BackupRequest::ClusterSnapshot(cut, from)).await
        }
        Command::BackupRead { cut, shard, ranges, bytes } => {
            backup::step(port, backup::read(cut, shard, ranges, bytes)).await
        }
        Command::BackupEnd { cut } => backup::step(port, BackupRequest::End(cut)).await,
        Command::TopicsRoutes { topic } => cluster::routes(port, topic).await,
        Command::TopicsCreate { topic, partitions } => {
            let partitions = u16::try_from(partitions.unwrap_or(0))
                .map_err(|_| RequestError::Quota(Limit::TopicPartitions))?;
            topics::create(port, topic, partitions).await
        }
        Command::TopicsDelete { topic } => {
            ask!(port, R::DeleteTopic(topic), A::Topic { .. } => replies::deleted())
        }
        Command::TopicsPurge { topic, unread: true } => {
            ask!(port, R::PurgeUnread(topic), A::Count(purged) => replies::purged(purged, 0))
        }
        Command::TopicsPurge { topic, unread: false } => {
            ask!(port, R::Purge(topic), A::Purged(purged, cancelled) => replies::purged(purged, cancelled))
        }
        Command::TopicsSalvage { topic } => {
            ask!(port, R::Salvage(topic), A::Count(count) => replies::number("given_up", count))
        }
        Command::TopicsConfigure(configure) => topics::configure(port, configure).await,
        Command::TopicsDescribe { topic } => list(port, Some(topic), None, replies::topic).await,
        Command::TopicsList {} => list(port, None, None, replies::topics).await,
        Command::GroupsCreate(create) => groups::create(port, create).await,
        Command::GroupsList { topic } => list(port, topic, None, replies::groups).await,
        Command::GroupsDescribe { group, topic } => {
            list(port, topic, Some(group), replies::assignment).await
        }
        Command::GroupsDelete { group, topic } => {
            ask!(port, R::DeleteGroup { topic, group }, A::Done => replies::deleted())
        }
        Command::GroupsRules { group, topic } => {
            groups::change_rules(port, topic, group, RulesChange::default()).await
        }
        Command::GroupsPause { group, topic } => {
            groups::change_rules(port, topic, group, pause(true)).await
        }
        Command::GroupsResume { group, topic } => {
            groups::change_rules(port, topic, group, pause(false)).await
        }
        Command::GroupsConfigure(configure) => groups::configure(port, configure).await,
        Command::GroupsSeek(seek) => replay::seek(port, seek).await,
        Command::Top {} => {
            list(port, None, None, async move |view: &View| replies::top(view, &node).await).await
        }
        Command::Peek(peek) => peek::page(port, &peek.topic, &peek).await,
        Command::DlqList(peek) => peek::page(port, &format!("{}.dlq", peek.topic), &peek).await,
        Command::DlqRedrive(redrive) => replay::redrive(port, redrive).await,
        Command::ScheduledList(list) => scheduled::list(port, list).await,
        Command::ScheduledCancel { topic, key, key_base64 } => {
            let key = grammar::key(key.as_deref(), key_base64.as_deref())?;
            scheduled::cancel(port, &topic, key).await
        }
        Command::ExplainGroup { topic, group } => {
            list(port, Some(topic), group, explain::groups).await
        }
        Command::ExplainMessage { topic, partition, sequence } => {
            explain::message(port, &topic, partition, sequence).await
        }
    }
}
