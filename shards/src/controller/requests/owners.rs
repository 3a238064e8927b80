//! Plans a request, taking its principal and the owners of groups into account.

use std::sync::Arc;

use super::plan::{Plan, Then};
use super::planner::Planner;
use crate::catalog::{AdminAnswer, AdminRequest, Edit, GroupKey};
use crate::groups::{OwnerRequest, Owners};
use crate::model::{Limit, Principal, RequestError};
use crate::queues::QueueName;

/// As many as there can be groups, and as many again for Kafka's that have not committed yet.
const OWNERS_MAX: usize = 2 * 65_535;

pub struct OwnerPlanner<'a> {
    pub owners: Owners<'a>,
    pub planner: Planner<'a>,
}

impl OwnerPlanner<'_> {
    pub fn plan(&self, request: &AdminRequest) -> Result<Plan, RequestError> {
        let AdminRequest::By(principal, request) = request else { return self.plan_bare(request) };
        for key in self.owners.concerned(request) {
            self.owners.check(principal, &key)?;
        }
        let mut plan = self.plan_bare(request)?;
        let edit = self.change_of_owner(principal, request, &mut plan)?;
        plan.edits.extend(edit);
        Ok(plan)
    }

    /// What it means for a group's owner that this principal makes a request.
    fn change_of_owner(
        &self,
        principal: &Arc<Principal>,
        request: &AdminRequest,
        plan: &mut Plan,
    ) -> Result<Option<Edit>, RequestError> {
        let owners = self.owners;
        let find =
            |topic, group| owners.catalog.named(topic).map(|topic| owners.find(topic, group));
        match (request, &mut plan.then) {
            (AdminRequest::Owner(OwnerRequest::ClaimKafka(group)), _) => {
                self.claim(GroupKey::kafka(group), principal)
            }
            (AdminRequest::Owner(OwnerRequest::Claim(topic, group)), _) => {
                self.claim(find(topic, group)?.ok_or(RequestError::UnknownGroup)?, principal)
            }
            (AdminRequest::Join { group, .. }, Then::Join(applicant)) => {
                let key = GroupKey::native(applicant.route.topic, group);
                applicant.principal = Some((principal.clone(), key.clone()));
                // Without a majority, reads go on. The group then gets its owner at a later join.
                if self.planner.can_commit { self.claim(key, principal) } else { Ok(None) }
            }
            (AdminRequest::DeleteGroup { topic, group }, _) => {
                let kafka = find(topic, group)?.filter(|key| key.topic.is_none());
                Ok(kafka.and_then(|_| self.release(group, 1)))
            }
            _ => Ok(None),
        }
    }

    fn plan_bare(&self, request: &AdminRequest) -> Result<Plan, RequestError> {
        let AdminRequest::Owner(request) = request else { return self.planner.plan(request) };
        let edit = match request {
            // Only a principal can own a group.
            OwnerRequest::Claim(..) | OwnerRequest::ClaimKafka(_) => None,
            OwnerRequest::Set(topic, group, owner) => {
                self.set(self.owners.ownable(topic, group)?, owner.as_deref())?
            }
            OwnerRequest::Release(group) => self.release(group, 0),
            OwnerRequest::Create { topic: name, group, start, owner } => {
                let topic = self.owners.catalog.named(name)?;
                let (id, known) = (topic.route.topic, topic.groups.get(group));
                let mut plan = self.planner.plan(&match start {
                    Some(start) => AdminRequest::CreateGroup(name.clone(), group.clone(), *start),
                    None => AdminRequest::Enrol(id, group.clone()),
                })?;
                plan.then = Then::Answer(AdminAnswer::Group { existed: known.is_some() });
                let key = match known.map_or(start.is_none(), |group| group.rules.is_kafka()) {
                    true => GroupKey::kafka(group),
                    false => GroupKey::native(id, group),
                };
                if let Some(owner) = owner {
                    plan.edits.extend(self.set(key, Some(owner))?);
                }
                return Ok(plan);
            }
        };
        Ok(Plan::without_shards(edit, Then::DONE))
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
