//! Plans a request, taking its principal and the owners of groups into account.

use std::sync::Arc;

use super::planned::{Plan, Then};
use crate::catalog::{AdminAnswer, AdminRequest, Edit, GroupKey};
use crate::groups::{OwnerRequest, Owners};
use crate::model::{Limit, Principal, RequestError, Route, TopicId};
use crate::queues::QueueName;

/// As many as there can be groups, and as many again for Kafka's that have not committed yet.
const OWNERS_MAX: usize = 2 * 65_535;

pub struct Planner<'a> {
    pub owners: Owners<'a>,
    /// Whether the catalog can change now.
    pub can_commit: bool,
    /// Plans a request whoever makes it.
    pub plain: &'a dyn Fn(&AdminRequest) -> Result<Plan, RequestError>,
}

impl Planner<'_> {
    pub fn plan(&self, request: &AdminRequest) -> Result<Plan, RequestError> {
        match request {
            AdminRequest::By(principal, bare) => {
                self.owners.check_request(principal, bare)?;
                self.permitted(principal, bare)
            }
            AdminRequest::Owner(request) => self.change(request),
            _ => (self.plain)(request),
        }
    }

    fn permitted(
        &self,
        principal: &Arc<Principal>,
        request: &AdminRequest,
    ) -> Result<Plan, RequestError> {
        let (owners, catalog) = (self.owners, self.owners.catalog);
        let mut edit = None;
        let mut plan = match request {
            AdminRequest::Owner(OwnerRequest::ClaimKafka(group)) => {
                edit = self.claim(GroupKey::kafka(group), principal)?;
                catalog_only(Then::Answer(AdminAnswer::Done))
            }
            AdminRequest::Owner(OwnerRequest::Claim(topic, group)) => {
                let key =
                    owners.find(catalog.named(topic)?, group).ok_or(RequestError::UnknownGroup)?;
                edit = self.claim(key, principal)?;
                catalog_only(Then::Answer(AdminAnswer::Done))
            }
            _ => self.plan(request)?,
        };
        match (request, &mut plan) {
            (AdminRequest::Join { group, .. }, Plan::Shards(route, _, Then::Join(applicant))) => {
                let key = GroupKey::native(route.topic, group);
                applicant.principal = Some((principal.clone(), key.clone()));
                // Without a majority, reads go on. The group then gets its owner at a later join.
                if self.can_commit {
                    edit = self.claim(key, principal)?;
                }
            }
            (AdminRequest::DeleteGroup { topic, group }, _) => {
                let key = owners.find(catalog.named(topic)?, group);
                if key.is_some_and(|key| key.topic.is_none()) {
                    edit = self.release(group, 1);
                }
            }
            _ => {}
        }
        Ok(with_edit(plan, edit))
    }

    fn change(&self, request: &OwnerRequest) -> Result<Plan, RequestError> {
        let done = || catalog_only(Then::Answer(AdminAnswer::Done));
        Ok(match request {
            // Only a principal can own a group.
            OwnerRequest::Claim(..) | OwnerRequest::ClaimKafka(_) => done(),
            OwnerRequest::Set(topic, group, owner) => {
                with_edit(done(), self.set(self.owners.ownable(topic, group)?, owner.as_deref())?)
            }
            OwnerRequest::Release(group) => with_edit(done(), self.release(group, 0)),
            OwnerRequest::Create { topic: name, group, start, owner } => {
                let topic = self.owners.catalog.named(name)?;
                let (id, known) = (topic.route.topic, topic.groups.get(group));
                let mut plan = (self.plain)(&match start {
                    Some(start) => AdminRequest::CreateGroup(name.clone(), group.clone(), *start),
                    None => AdminRequest::Enrol(id, group.clone()),
                })?;
                if let Plan::Shards(.., then) = &mut plan {
                    *then = Then::Answer(AdminAnswer::Group { existed: known.is_some() });
                }
                let key = match known.map_or(start.is_none(), |group| group.rules.is_kafka()) {
                    true => GroupKey::kafka(group),
                    false => GroupKey::native(id, group),
                };
                match owner {
                    Some(owner) => with_edit(plan, self.set(key, Some(owner))?),
                    None => plan,
                }
            }
        })
    }

    fn claim(&self, key: GroupKey, principal: &Principal) -> Result<Option<Edit>, RequestError> {
        match self.owners.owner(&key).is_some() || is_default_queue(&key) {
            true => Ok(None),
            false => self.set(key, principal.name.as_deref()),
        }
    }

    fn set(&self, key: GroupKey, owner: Option<&str>) -> Result<Option<Edit>, RequestError> {
        match self.owners.owner(&key) {
            current if current == owner => Ok(None),
            _ if is_default_queue(&key) => Err(RequestError::OpenGroup),
            None if self.owners.catalog.owners.size() >= OWNERS_MAX => {
                Err(RequestError::Quota(Limit::Groups))
            }
            _ => Ok(Some(Edit::Owner(key, owner.map(str::to_owned)))),
        }
    }

    /// Frees a Kafka group's name, if it has no members, and no topics but those `leaving` it now.
    fn release(&self, group: &str, leaving: usize) -> Option<Edit> {
        let Owners { catalog, groups } = self.owners;
        let topics = catalog.kafka_groups().filter(|(name, ..)| *name == group).count();
        let key = GroupKey::kafka(group);
        let is_unused =
            topics <= leaving && groups.get(group, catalog).is_none_or(|known| known.is_empty);
        (is_unused && self.owners.owner(&key).is_some()).then_some(Edit::Owner(key, None))
    }
}

fn is_default_queue(key: &GroupKey) -> bool {
    key.topic.is_some() && key.name == QueueName::DEFAULT_GROUP
}

/// A plan that waits for no shard.
pub fn catalog_only(then: Then) -> Plan {
    let route = Route { topic: TopicId::default(), wire_id: 0, name: "".into(), shards: [].into() };
    Plan::Shards(route, None, then)
}

pub fn with_edit(plan: Plan, edit: Option<Edit>) -> Plan {
    match (plan, edit) {
        (Plan::Shards(route, first, then), Some(edit)) => {
            Plan::Shards(route, Some(Edit::All(first.into_iter().chain([edit]).collect())), then)
        }
        (plan, _) => plan,
    }
}
