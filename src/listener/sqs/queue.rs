//! Finds a queue, and carries requests about it to the controller and the shards.

use std::rc::Rc;

use mortarmq_shards::catalog::{
    AdminAnswer, AdminRequest, Catalog, CatalogSnapshot, GroupKey, Topic,
};
use mortarmq_shards::model::{GroupId, RequestError, Route};
use mortarmq_shards::partition::deliver::GroupRules;
use mortarmq_shards::partition::query::{Query, QueryAnswer};
use mortarmq_shards::queues::{Census, QueueChange, QueueName, QueueRequest};

use crate::listener::session::{Port, for_each_shard};

/// A queue, as one snapshot of the catalog has it.
pub struct Queue {
    pub name: QueueName,
    catalog: Rc<CatalogSnapshot>,
    /// Its own topic and group, and then its dead-letter subscriptions.
    pub sources: Vec<(Route, GroupId)>,
    /// With none left unset that the node has a default for.
    pub rules: GroupRules,
}

impl Queue {
    pub async fn find(port: &Port, name: QueueName) -> Result<Self, RequestError> {
        let catalog = port.catalog().await;
        let (topic, group) =
            catalog.queue(&name).map_err(|unknown| catalog.miss(unknown, port.now_ms.get()))?;
        let sources = [(topic, group)].into_iter().chain(catalog.dlq_subscriptions(&name));
        let sources: Vec<_> =
            sources.map(|(topic, group)| (topic.route.clone(), group.id)).collect();
        for (route, _) in &sources {
            port.await_shards(&catalog, route.topic).await;
        }
        let mut rules = port.shared.policy.rules(group.rules);
        rules.max_age_ms = topic.limits.group_age_ms(rules.max_age_ms);
        Ok(Self { name, catalog, sources, rules })
    }

    /// Whether the catalog has changed since it was found.
    pub fn is_stale(&self, port: &Port) -> bool {
        port.catalog_at_once().is_none_or(|catalog| catalog.index != self.catalog.index)
    }

    fn topic(&self) -> &Topic {
        &self.catalog.topics[&self.route().topic]
    }

    pub fn route(&self) -> &Route {
        &self.sources[0].0
    }

    pub fn group(&self) -> GroupId {
        self.sources[0].1
    }

    pub fn target(&self) -> Option<QueueName> {
        self.catalog.dead_letter_queue(&self.topic().groups[&self.name.group])
    }

    pub fn owner(&self) -> Option<&str> {
        let key = GroupKey::native(self.route().topic, &self.name.group);
        self.catalog.owners.get(&key).map(String::as_str)
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.topic().group_properties.get(&self.group())?.get(name).map(String::as_str)
    }

    /// The properties whose names start with `prefix`, with the prefix removed.
    pub fn properties_under(
        &self,
        prefix: &'static str,
    ) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        let all = self.topic().group_properties.get(&self.group()).into_iter().flatten();
        all.filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, value.as_str())))
    }

    pub fn cluster_id(&self) -> u64 {
        self.catalog.cluster_id
    }

    pub async fn change(&self, port: &Port, change: QueueChange) -> Result<(), RequestError> {
        ask(port, QueueRequest::Change(self.name.clone(), change.into())).await.map(drop)
    }

    pub async fn change_properties(
        &self,
        port: &Port,
        properties: Vec<(String, Option<String>)>,
    ) -> Result<(), RequestError> {
        self.change(port, QueueChange { properties, ..QueueChange::default() }).await
    }
}

pub async fn ask(port: &Port, request: QueueRequest) -> Result<AdminAnswer, RequestError> {
    port.ask(AdminRequest::Queue(request)).await
}

/// All queues, or those that have `property`, each with its dead-letter queue.
pub fn list(catalog: &Catalog, property: Option<&str>) -> Vec<(QueueName, Option<QueueName>)> {
    let mut all = Vec::new();
    for topic in catalog.topics.values() {
        for (name, group) in topic.queues() {
            let properties = topic.group_properties.get(&group.id);
            if property.is_none_or(|wanted| properties.is_some_and(|all| all.contains_key(wanted)))
            {
                let name = QueueName { topic: topic.route.name.to_string(), group: name.clone() };
                all.push((name, catalog.dead_letter_queue(group)));
            }
        }
    }
    all.sort_unstable();
    all
}

/// Deletes a topic if only a deleted queue has used it, and none of its dead letters waits.
pub async fn retire(port: &Port, route: &Route) -> Result<(), RequestError> {
    // No shard is closed until all have agreed, or it would hold up a topic that is in use
    // elsewhere.
    for closes in [false, true] {
        let queries = for_each_shard(route, Query::Abandoned { closes });
        let answers = port.query(queries).await?;
        if !answers.iter().all(|answer| matches!(answer, QueryAnswer::Abandoned(true))) {
            return Ok(());
        }
    }
    ask(port, QueueRequest::Retire(route.topic)).await.map(drop)
}

/// The sum over some groups, on all their shards.
pub async fn census(port: &Port, sources: &[(Route, GroupId)]) -> Result<Census, RequestError> {
    let mut queries = Vec::new();
    for (route, group) in sources {
        queries.extend(for_each_shard(route, Query::Census(*group)));
    }
    let mut sum = Census::default();
    for answer in port.query(queries).await? {
        let QueryAnswer::Census(counts) = answer else { unreachable!("it asked for a census") };
        sum.visible += counts.visible;
        sum.hidden += counts.hidden;
        sum.scheduled += counts.scheduled;
    }
    Ok(sum)
}
