//! The coordinator of a shard's groups, while the shard leads. It decides at once, and holds each
//! answer back until all that it rests on is committed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::group::{GroupReply, GroupTurn, LiveGroup};
use super::messages::{GenerationId, GroupAnswer, GroupError, GroupNews, GroupRequest};
use super::state::{GroupChange, GroupState, GroupStates, member_bytes};
use crate::messages::ReplyTo;
use crate::model::{GroupId, ShardId, TICK_MS};

/// A group that keeps committing is reported no more often than this.
const COMMIT_NEWS_MS: u64 = 250;
/// The last quarter of the memory is for groups up to this size.
const SMALL_GROUP_BYTES: usize = 32 << 10;

#[derive(Debug, Default)]
pub struct Coordinator {
    shard: ShardId,
    budget_bytes: usize,
    groups: BTreeMap<String, LiveGroup>,
    last_number: u64,
    /// Those that have members, or wait for some.
    active: BTreeSet<String>,
    bytes: usize,
    due_ms: Option<u64>,
    /// The changes that the shard has yet to take for its log.
    unwritten: Vec<(String, GroupChange)>,
    /// How many changes it has made, and how many of those are committed.
    changes: u64,
    committed: u64,
    /// Each waits until so many changes are committed.
    answers: VecDeque<(u64, ReplyTo, GroupAnswer)>,
    news: PendingNews,
}

/// What the catalog's leader has yet to hear.
#[derive(Debug, Default)]
struct PendingNews {
    knows_nothing: bool,
    changed: BTreeSet<String>,
    committed: Vec<GroupId>,
    /// The commits that it was told of since `recent_from_ms`.
    recent: BTreeSet<GroupId>,
    recent_from_ms: u64,
}

impl Coordinator {
    pub fn new(shard: ShardId) -> Self {
        Self { shard, ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.budget_bytes = bytes as usize;
    }

    /// Takes over the groups that earlier leaders left in the shard's state.
    pub fn start_serving(&mut self, leader_epoch: u64, stored: &GroupStates, now_ms: u64) {
        for (name, state) in &stored.by_name {
            self.bytes += state.bytes(name);
            self.active.extend((!state.is_empty()).then(|| name.clone()));
            self.groups.insert(name.clone(), LiveGroup::load(state.clone(), now_ms));
        }
        (self.last_number, self.due_ms) = (leader_epoch << 32, Some(now_ms));
        self.repeat_news();
    }

    /// Forgets all but what is stored, and returns those who wait for an answer.
    pub fn step_down(&mut self) -> impl Iterator<Item = ReplyTo> + use<> {
        let Self { shard, budget_bytes, .. } = *self;
        let fresh = Self { shard, budget_bytes, ..Self::default() };
        let Self { answers, groups, .. } = std::mem::replace(self, fresh);
        let held = answers.into_iter().map(|(_, reply_to, _)| reply_to);
        held.chain(groups.into_values().flat_map(LiveGroup::into_waiting))
    }

    /// Takes a request. Its answer comes from [`Coordinator::poll_answer`], now or later.
    pub fn ask(&mut self, reply_to: ReplyTo, request: GroupRequest, now_ms: u64) {
        let reply = self.reply(reply_to, request, now_ms);
        if let Some(answer) = reply.unwrap_or_else(|error| Some(GroupAnswer::Failed(error))) {
            self.answers.push_back((self.changes, reply_to, answer));
        }
    }

    fn reply(&mut self, reply_to: ReplyTo, request: GroupRequest, now_ms: u64) -> GroupReply {
        self.check_room(&request)?;
        match request {
            GroupRequest::Join(claim, profile) => {
                return self.change(claim.group.clone(), now_ms, |group, turn| {
                    group.join(reply_to, claim, *profile, turn)
                });
            }
            GroupRequest::Sync(claim, assignments) => {
                return self.change(claim.group.clone(), now_ms, |group, turn| {
                    group.sync(reply_to, &claim, assignments, turn)
                });
            }
            GroupRequest::Heartbeat(claim) => {
                let group = self.groups.get_mut(&claim.group).ok_or(GroupError::UnknownMember)?;
                group.heartbeat(&claim, now_ms)?
            }
            GroupRequest::Leave(claim) => {
                self.change(claim.group.clone(), now_ms, |group, turn| group.leave(claim, turn))?
            }
            GroupRequest::Forget(name) => self.forget(name)?,
            GroupRequest::Commit(claim, ids) => {
                let mut unknown = LiveGroup::default();
                let group = self.groups.get_mut(&claim.group).unwrap_or(&mut unknown);
                group.admit_commit(&claim, now_ms)?;
                self.news.note_commit(ids, now_ms);
                let id = |number| GenerationId { shard: self.shard, number };
                return Ok(Some(GroupAnswer::Admitted(group.state().generation_number.map(id))));
            }
            GroupRequest::Describe(name) => {
                let view = self.groups.get(&name).map(|group| group.state().view());
                return Ok(Some(GroupAnswer::Described(view)));
            }
            GroupRequest::Summarize(name) => {
                let groups = match name {
                    Some(name) => self.groups.range(name.clone()..=name),
                    None => self.groups.range::<String, _>(..),
                };
                let summaries = groups.map(|(name, group)| (name.clone(), group.state().summary()));
                return Ok(Some(GroupAnswer::Summaries(summaries.collect())));
            }
        }
        Ok(Some(GroupAnswer::Done))
    }

    /// Forgets a group, unless it has members.
    pub fn forget(&mut self, name: String) -> Result<(), GroupError> {
        self.change(name, 0, LiveGroup::forget)
    }

    /// Lets a group act, and queues its changes and its answers.
    fn change<T>(
        &mut self,
        name: String,
        now_ms: u64,
        act: impl FnOnce(&mut LiveGroup, &mut GroupTurn<'_>) -> T,
    ) -> T {
        let mut group = self.groups.remove(&name).unwrap_or_default();
        self.bytes -= group.state().bytes(&name);
        let last_number = &mut self.last_number;
        let mut turn = GroupTurn { now_ms, last_number, changes: Vec::new(), answers: Vec::new() };
        let result = act(&mut group, &mut turn);
        self.changes += turn.changes.len() as u64;
        self.unwritten.extend(turn.changes.into_iter().map(|change| (name.clone(), change)));
        for (reply_to, answer) in turn.answers {
            self.answers.push_back((self.changes, reply_to, answer));
        }
        self.due_ms = self.due_ms.into_iter().chain(group.due_ms()).min();
        self.bytes += group.state().bytes(&name);
        match group.state().is_empty() {
            true => self.active.remove(&name),
            false => self.active.insert(name.clone()),
        };
        if !group.state().is_blank() {
            self.groups.insert(name, group);
        }
        result
    }

    /// Refuses a request that would add too much memory. One that only repeats what is stored adds
    /// none, so that a full coordinator still serves the members that it has.
    fn check_room(&self, request: &GroupRequest) -> Result<(), GroupError> {
        let (GroupRequest::Join(claim, _) | GroupRequest::Sync(claim, _)) = request else {
            return Ok(());
        };
        let group = self.groups.get(&claim.group);
        let growth = match request {
            GroupRequest::Join(_, profile) => {
                let former = group.and_then(|it| it.state().members.get(it.subject(claim)));
                let former = former.map(|old| member_bytes(&old.profile, old.instance.as_deref()));
                member_bytes(profile, claim.instance.as_deref()).saturating_sub(former.unwrap_or(0))
            }
            GroupRequest::Sync(_, assignments) => assignments.iter().map(|it| it.1.len()).sum(),
            _ => 0,
        };
        let is_large = || {
            growth + group.map_or(0, |group| group.state().bytes(&claim.group)) > SMALL_GROUP_BYTES
        };
        let total = self.bytes + growth;
        if growth > 0
            && total > self.budget_bytes / 4 * 3
            && (total > self.budget_bytes || is_large())
        {
            tracing::warn!(
                shard = self.shard.0,
                group = claim.group,
                "there is no memory for more of this Kafka group; raise memory_max_bytes"
            );
            return Err(GroupError::Full);
        }
        Ok(())
    }

    /// When [`Coordinator::tick`] next has something to do.
    pub fn due_ms(&self) -> Option<u64> {
        self.due_ms
    }

    /// Ends the sessions and the waits that are over.
    pub fn tick(&mut self, now_ms: u64) {
        if self.due_ms.is_none_or(|due_ms| due_ms > now_ms) {
            return;
        }
        let is_due = |group: &LiveGroup| group.due_ms().is_some_and(|due_ms| due_ms <= now_ms);
        let due = self.active.iter().filter(|name| is_due(&self.groups[*name]));
        for name in Vec::from_iter(due.cloned()) {
            self.change(name, now_ms, LiveGroup::tick);
        }
        // Each round looks at every member, so rounds are a tick apart at least.
        let next_ms = self.active.iter().filter_map(|name| self.groups[name].due_ms()).min();
        self.due_ms = next_ms.map(|due_ms| due_ms.max(now_ms + TICK_MS));
    }

    /// The changes that go into the next entry, each with its group's name.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (String, GroupChange)> {
        self.unwritten.drain(..)
    }

    /// The oldest of its changes that was not committed now is.
    pub fn change_committed(&mut self, name: &str) {
        self.committed += 1;
        self.news.changed.insert(name.to_owned());
    }

    pub fn poll_answer(&mut self) -> Option<(ReplyTo, GroupAnswer)> {
        let (_, reply_to, answer) =
            self.answers.pop_front_if(|(after, ..)| *after <= self.committed)?;
        Some((reply_to, answer))
    }

    /// The next news has to be complete, since the catalog's leader may have missed some.
    pub fn repeat_news(&mut self) {
        self.news.knows_nothing = true;
    }

    pub fn poll_news(&mut self, stored: &GroupStates) -> Option<GroupNews> {
        let news = &mut self.news;
        let is_complete = std::mem::take(&mut news.knows_nothing);
        if is_complete {
            news.changed = stored.by_name.keys().cloned().collect();
        } else if news.changed.is_empty() && news.committed.is_empty() {
            return None;
        }
        // A commit that follows a leave has to be reported, or the group would count as idle.
        if !news.changed.is_empty() {
            news.recent.clear();
        }
        let summarize = |name| {
            let summary = stored.by_name.get(&name).map(GroupState::summary);
            (name, summary)
        };
        let groups = std::mem::take(&mut news.changed).into_iter().map(summarize).collect();
        Some(GroupNews { is_complete, groups, committed: std::mem::take(&mut news.committed) })
    }
}

impl PendingNews {
    fn note_commit(&mut self, ids: Vec<GroupId>, now_ms: u64) {
        if now_ms >= self.recent_from_ms + COMMIT_NEWS_MS {
            (self.recent, self.recent_from_ms) = (BTreeSet::new(), now_ms);
        }
        self.committed.extend(ids.into_iter().filter(|id| self.recent.insert(*id)));
    }
}
