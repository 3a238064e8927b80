//! Plans what a request changes about the owners of groups.

use std::sync::Arc;

use super::plan::{Plan, Then};
use crate::catalog::{AdminRequest, Edit, GroupKey, OwnerRequest};
use crate::groups::Owners;
use crate::model::{Limit, Principal, RequestError};
use crate::queues::QueueName;

/// How many more owners than groups there may be. They are of Kafka's that have not committed yet.
const SPARE_OWNERS: usize = 131_070;

pub struct OwnerPlanner<'a> {
    pub owners: Owners<'a>,
    /// Who makes the request, unless the node lets everyone in.
    pub principal: Option<&'a Arc<Principal>>,
    /// Whether the catalog can change now.
    pub can_commit: bool,
}

impl OwnerPlanner<'_> {
    /// Adds to a request's plan what the request means for its group's owner.
    pub fn complete(&self, request: &AdminRequest, plan: &mut Plan) -> Result<(), RequestError> {
        match (request, self.principal, &mut plan.then) {
            (AdminRequest::Owner(request), ..) => plan.edits.extend(self.change(request)?),
            (AdminRequest::Join { group, .. }, Some(principal), Then::Join(applicant)) => {
                let key = GroupKey::native(applicant.route.topic, group);
                applicant.principal = Some((principal.clone(), key.clone()));
                // Without a majority, reads go on. The group then gets its owner at a later join.
                if self.can_commit {
                    plan.edits.extend(self.claim(key)?);
                }
            }
            (AdminRequest::DeleteGroup { topic, group }, Some(_), _)
                if self.owners.catalog.named(topic)?.kafka_group(group).is_some() =>
            {
                plan.edits.extend(self.release(group, 1))
            }
            _ => {}
        }
        Ok(())
    }

    fn change(&self, request: &OwnerRequest) -> Result<Option<Edit>, RequestError> {
        let owners = self.owners;
        match request {
            // Only a principal can own a group.
            OwnerRequest::Claim(..) if self.principal.is_none() => Ok(None),
            OwnerRequest::Claim(topic, group) => {
                let key = owners.find(owners.catalog.named(topic)?, group);
                self.claim(key.ok_or(RequestError::UnknownGroup)?)
            }
            OwnerRequest::ClaimKafka(group) => self.claim(GroupKey::kafka(group)),
            OwnerRequest::Set(topic, group, owner) => {
                self.set(owners.ownable(topic, group)?, owner.as_deref())
            }
            OwnerRequest::Release(group) => Ok(self.release(group, 0)),
            OwnerRequest::Create { owner: None, .. } => Ok(None),
            OwnerRequest::Create { topic, group, start, owner } => {
                let topic = owners.catalog.named(topic)?;
                let key = match start.is_none() || topic.kafka_group(group).is_some() {
                    true => GroupKey::kafka(group),
                    false => GroupKey::native(topic.route.topic, group),
                };
                self.set(key, owner.as_deref())
            }
        }
    }

    fn claim(&self, key: GroupKey) -> Result<Option<Edit>, RequestError> {
        match self.owners.owner(&key).is_some() || is_default_queue(&key) {
            true => Ok(None),
            false => self.set(key, self.principal.and_then(|principal| principal.name.as_deref())),
        }
    }

    fn set(&self, key: GroupKey, owner: Option<&str>) -> Result<Option<Edit>, RequestError> {
        let catalog = self.owners.catalog;
        match self.owners.owner(&key) {
            current if current == owner => Ok(None),
            _ if is_default_queue(&key) => Err(RequestError::OpenGroup),
            None if catalog.owners.size() >= catalog.group_count() + SPARE_OWNERS => {
                Err(RequestError::Quota(Limit::Groups))
            }
            _ => Ok(Some(Edit::Owner(key, owner.map(str::to_owned)))),
        }
    }

    /// Frees a Kafka group's name, if it has no members, and no topics but those `leaving` it now.
    fn release(&self, group: &str, leaving: usize) -> Option<Edit> {
        let Owners { catalog, groups } = self.owners;
        let topics = catalog.kafka_topics(group).count();
        let key = GroupKey::kafka(group);
        let is_unused =
            topics <= leaving && groups.get(group, catalog).is_none_or(|known| known.is_empty);
        (is_unused && self.owners.owner(&key).is_some()).then_some(Edit::Owner(key, None))
    }
}

fn is_default_queue(key: &GroupKey) -> bool {
    key.topic.is_some() && key.name == QueueName::DEFAULT_GROUP
}
