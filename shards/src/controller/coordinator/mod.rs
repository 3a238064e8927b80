//! The coordinator of Kafka's groups. It lives with the catalog's leader, and members join again
//! after a failover. What they have committed is in the shards.

mod group;
mod idle;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use self::group::Turn;
use self::group::{Group, MEMBER_BYTES, Reply, weight};
pub use self::idle::CatalogTime;
use self::idle::IdleClocks;
use crate::messages::{AdminAnswer, Claim, GroupAnswer, GroupError, GroupRequest, GroupView};
use crate::model::report::MemberReport;
use crate::model::{ConnectionId, MemberId, Now, Ownership, RequestError, TopicId};

use crate::state::catalog::{self, Catalog, Edit, GroupKey, Topic};

/// A group that never committed is forgotten this long after its last member.
pub const UNUSED_MS: u64 = 600_000;

#[derive(Debug)]
pub struct Coordinator {
    groups: BTreeMap<String, Group>,
    idle: IdleClocks,
    last_member: u64,
    /// The groups' memory when it was last counted, plus all that was added since.
    bytes: usize,
    budget_bytes: usize,
}

/// Every topic's Kafka groups.
pub fn enrolled(catalog: &Catalog) -> impl Iterator<Item = (&String, &Topic, &catalog::Group)> {
    let all = catalog
        .topics
        .values()
        .flat_map(|topic| topic.groups.iter().map(move |(name, group)| (name, topic, group)));
    all.filter(|(.., group)| group.rules.is_kafka())
}

impl Coordinator {
    pub fn new(budget_bytes: usize) -> Self {
        Self {
            groups: BTreeMap::new(),
            idle: IdleClocks::default(),
            last_member: 0,
            bytes: 0,
            budget_bytes,
        }
    }

    /// Answers a request, now or later. `term` is the catalog's, which keeps member ids from
    /// repeating.
    pub fn ask(
        &mut self,
        (connection, request): (ConnectionId, GroupRequest),
        (catalog, term): (&Catalog, u64),
        on: &mut Turn<'_>,
    ) {
        self.last_member = self.last_member.max(term << 32);
        let reply = self.reply(connection, request, catalog, on);
        if let Some(answer) = reply.unwrap_or_else(|error| Some(GroupAnswer::Failed(error))) {
            on.out.answer(connection, Ok(AdminAnswer::Coordinator(answer)));
        }
    }

    fn reply(
        &mut self,
        connection: ConnectionId,
        request: GroupRequest,
        catalog: &Catalog,
        on: &mut Turn<'_>,
    ) -> Reply {
        match request {
            GroupRequest::Join(claim, profile) => {
                self.make_room(weight(&profile))?;
                let topics =
                    profile.topics.iter().filter_map(|name| catalog.names.get(name.as_str()));
                self.used(&claim.group, topics.copied(), catalog);
                self.last_member += 1;
                let name: String = claim
                    .instance
                    .as_ref()
                    .unwrap_or(&profile.client_id)
                    .chars()
                    .take(100)
                    .collect();
                let fresh = (MemberId(self.last_member), format!("{name}-{:x}", self.last_member));
                return self.open(&claim.group, on.now_ms)?.join(
                    (connection, claim, *profile),
                    fresh,
                    on,
                );
            }
            GroupRequest::Sync(claim, assignments) => {
                self.make_room(assignments.iter().map(|(_, assignment)| assignment.len()).sum())?;
                return self.known(&claim)?.sync((connection, &claim), assignments, on);
            }
            GroupRequest::Heartbeat(claim) => self.known(&claim)?.heartbeat(&claim, on.now_ms)?,
            GroupRequest::Leave(claim) => self.leave(claim, catalog, on)?,
            GroupRequest::Forget(name) if self.groups.get(&name).is_none_or(Group::is_empty) => {
                self.groups.remove(&name);
            }
            GroupRequest::Forget(_) => return Err(GroupError::NotEmpty),
            GroupRequest::Describe(names) => {
                return Ok(Some(GroupAnswer::Groups(self.describe(names, catalog))));
            }
        }
        Ok(Some(GroupAnswer::Done))
    }

    fn leave(
        &mut self,
        claim: Claim,
        catalog: &Catalog,
        on: &mut Turn<'_>,
    ) -> Result<(), GroupError> {
        let name = claim.group.clone();
        self.known(&claim)?.leave(claim, on)?;
        if !self.has_members(&name) {
            for group in catalog.topics.values().filter_map(|topic| topic.groups.get(&name)) {
                self.idle.left(group.id);
            }
        }
        Ok(())
    }

    fn known(&mut self, claim: &Claim) -> Result<&mut Group, GroupError> {
        self.groups.get_mut(&claim.group).ok_or(GroupError::UnknownMember)
    }

    fn open(&mut self, name: &str, now_ms: u64) -> Result<&mut Group, GroupError> {
        if !self.groups.contains_key(name) {
            self.make_room(MEMBER_BYTES)?;
        }
        let group = self.groups.entry(name.to_owned()).or_default();
        group.active_ms = now_ms;
        Ok(group)
    }

    fn make_room(&mut self, bytes: usize) -> Result<(), GroupError> {
        if self.bytes + bytes > self.budget_bytes {
            self.bytes = self.groups.values().map(Group::bytes).sum();
        }
        self.bytes = Some(self.bytes + bytes)
            .filter(|all| *all <= self.budget_bytes)
            .ok_or(GroupError::Full)?;
        Ok(())
    }

    pub fn admit_commit(&mut self, claim: &Claim, now_ms: u64) -> Result<(), GroupError> {
        self.open(&claim.group, now_ms)?.admit_commit(claim, now_ms)
    }

    /// A member of a group subscribes to these topics, or the group commits in them.
    pub fn used(&mut self, name: &str, topics: impl Iterator<Item = TopicId>, catalog: &Catalog) {
        let groups = topics.filter_map(|id| catalog.topics.get(&id)?.groups.get(name));
        for group in groups.filter(|group| group.rules.is_kafka()) {
            self.idle.used(group.id);
        }
    }

    fn describe(&self, names: Option<Vec<String>>, catalog: &Catalog) -> Vec<GroupView> {
        let names = names.map(BTreeSet::from_iter);
        let is_wanted = |name: &String| names.as_ref().is_none_or(|names| names.contains(name));
        let live = self.groups.iter().filter(|(name, _)| is_wanted(name));
        let mut views: BTreeMap<_, _> =
            live.map(|(name, group)| (name, group.view(name))).collect();
        for (name, topic, _) in enrolled(catalog).filter(|(name, ..)| is_wanted(name)) {
            views
                .entry(name)
                .or_insert_with(|| Group::default().view(name))
                .topics
                .push(topic.route.clone());
        }
        let owned = catalog.owners.keys().take_while(|key| key.topic.is_none());
        for GroupKey { name, .. } in owned.filter(|key| is_wanted(&key.name)) {
            views.entry(name).or_insert_with(|| Group::default().view(name));
        }
        for (name, view) in &mut views {
            let committed = view.topics.iter().map(|route| route.name.clone());
            view.ownership = Ownership {
                group: name.to_string(),
                owner: catalog.owners.get(&GroupKey::kafka(name)).cloned(),
                topics: committed
                    .chain(self.subscriptions(name).into_iter().map(Into::into))
                    .collect(),
            };
        }
        views.into_values().collect()
    }

    pub fn has_members(&self, name: &str) -> bool {
        self.groups.get(name).is_some_and(|group| !group.is_empty())
    }

    /// The topics that a group's members subscribe to.
    pub fn subscriptions(&self, name: &str) -> BTreeSet<&str> {
        self.groups.get(name).map(Group::subscriptions).unwrap_or_default()
    }

    pub fn tick(&mut self, on: &mut Turn<'_>) {
        self.groups.values_mut().filter(|group| !group.is_empty()).for_each(|group| group.tick(on));
    }

    /// Whether [`Self::expire`] has something to record that a stop must not lose.
    pub fn has_news(&self) -> bool {
        self.idle.has_news()
    }

    /// The edits that take groups off the topics which they have not used for `retention_ms`, and
    /// that record since when a group is idle.
    pub fn expire(
        &mut self,
        catalog: &Catalog,
        retention_ms: u64,
        now: Now,
        time: CatalogTime,
    ) -> Vec<Edit> {
        let with_members = self.groups.iter().filter(|(_, group)| !group.is_empty());
        let subscriptions: BTreeMap<_, _> =
            with_members.map(|(name, group)| (name, group.subscriptions())).collect();
        let (mut edits, mut names, mut ids) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for (name, topic, group) in enrolled(catalog) {
            // Members that are not consumers do not say what they read, so it may be anything.
            let reads_it =
                |topics: &BTreeSet<&str>| topics.is_empty() || topics.contains(&*topic.route.name);
            if subscriptions.get(name).is_some_and(reads_it) {
                self.idle.used(group.id);
            }
            edits.extend(self.idle.review(topic, group.id, retention_ms, time));
            names.insert(name);
            ids.insert(group.id);
        }
        self.idle.end_round(|id| ids.contains(&id));
        let unused_ms = UNUSED_MS.min(retention_ms);
        self.groups.retain(|name, group| {
            !group.is_empty() || now.ms() - group.active_ms < unused_ms || names.contains(name)
        });
        edits
    }

    /// Forgets every member, and refuses those that wait.
    pub fn resign(&mut self, on: &mut Turn<'_>) {
        self.idle = IdleClocks::default();
        for connection in
            std::mem::take(&mut self.groups).into_values().flat_map(Group::into_waiting)
        {
            on.out.answer(connection, Err(RequestError::MetadataReadOnly));
        }
    }

    /// A group's generation, and its members, oldest first.
    pub fn report(&self, name: &str) -> (u32, Vec<MemberReport>) {
        self.groups.get(name).map(Group::report).unwrap_or_default()
    }
}
