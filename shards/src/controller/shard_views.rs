//! What the catalog's leader knows of each shard's leader, and what it has told it.

use super::envelopes::Envelopes;
use crate::catalog::{Catalog, Edit};
use crate::cluster::Lead;
use crate::groups::Memberships;
use crate::messages::{ShardMessage, ShardStatus};
use crate::model::{Now, ShardId, TICK_MS};
use crate::partition::Timelines;
use crate::replication::{GroupStatus, STALLED_MS};

#[derive(Debug, Default)]
pub struct ShardViews {
    views: Vec<ShardView>,
}

#[derive(Clone, Debug, Default)]
struct ShardView {
    status: Option<ShardStatus>,
    group_status: Option<GroupStatus>,
    /// Counted in ticks, so that a pause of the whole process makes no shard look silent.
    silent_ticks: u64,
    /// The serial of the last command that it is known to have applied.
    applied: u64,
    /// The leader epoch that commands were last sent to, and the serial of the last of them.
    sent: (u64, u64),
    /// The leader epoch that was last told of every member.
    knows_members: Option<u64>,
}

impl ShardViews {
    pub fn new(count: u16) -> Self {
        Self { views: vec![ShardView::default(); count.into()] }
    }

    pub fn count(&self) -> u16 {
        self.views.len() as u16
    }

    pub fn ids(&self) -> impl Iterator<Item = ShardId> + Clone + use<> {
        (0..self.count()).map(ShardId)
    }

    pub fn tick(&mut self) {
        self.views.iter_mut().for_each(|view| view.silent_ticks += 1);
    }

    pub fn on_status(&mut self, shard: ShardId, status: ShardStatus) {
        let view = &mut self.views[usize::from(shard.0)];
        let is_first = view.status.is_none();
        (view.status, view.silent_ticks) = (Some(status), 0);
        // A replica that starts afresh may come back with another history.
        view.applied =
            if status.rejoining || is_first { 0 } else { view.applied }.max(status.serial);
    }

    pub fn on_applied(&mut self, shard: ShardId, serial: u64) {
        let view = &mut self.views[usize::from(shard.0)];
        view.applied = view.applied.max(serial);
    }

    pub fn on_group_status(&mut self, shard: ShardId, group_status: Option<GroupStatus>) {
        self.views[usize::from(shard.0)].group_status = group_status;
    }

    pub fn group_status(&self, shard: ShardId) -> Option<&GroupStatus> {
        self.views.get(usize::from(shard.0))?.group_status.as_ref()
    }

    /// Adds views until there are `count`. It never removes any.
    pub fn grow(&mut self, count: u16) {
        self.views.resize_with(self.views.len().max(count.into()), ShardView::default);
    }

    /// Forgets a shard's status, since another replica may lead it now, and asks for a new one.
    pub fn reroute(&mut self, shard: ShardId, out: &mut Envelopes) {
        if let Some(view) = self.views.get_mut(usize::from(shard.0)) {
            *view = ShardView { applied: view.applied, ..ShardView::default() };
            out.tell_shard(shard, ShardMessage::ResendStatus);
        }
    }

    /// Asks the silent shards for their status again. One may have obeyed another catalog leader.
    pub fn remind(&mut self, out: &mut Envelopes) {
        for shard in self.ids() {
            if self.fresh_status(shard).is_none() {
                self.reroute(shard, out);
            }
        }
    }

    /// A shard's last status, however old. One that is still recovering has none.
    pub fn status(&self, shard: ShardId) -> Option<ShardStatus> {
        self.views.get(usize::from(shard.0))?.status
    }

    /// The same, unless the shard has fallen silent.
    pub fn fresh_status(&self, shard: ShardId) -> Option<ShardStatus> {
        let view = self.views.get(usize::from(shard.0))?;
        view.status.filter(|_| view.silent_ticks < STALLED_MS / TICK_MS)
    }

    /// The edits for the timelines that shards serve in, and that the catalog does not have yet.
    pub fn new_timelines(&self, catalog: &Catalog, now: Now) -> Vec<Edit> {
        let edit = |shard| {
            let timeline = self.status(shard).filter(|status| status.serving.is_some())?.timeline;
            let listed = catalog.timelines.get(&shard).copied().unwrap_or(0);
            (timeline != listed && !Timelines::may_recur(timeline, now))
                .then_some(Edit::Timeline(shard, timeline))
        };
        self.ids().filter_map(edit).collect()
    }

    pub fn has_applied(&self, shard: ShardId, serial: u64) -> bool {
        self.views.get(usize::from(shard.0)).is_some_and(|view| view.applied >= serial)
    }

    pub fn have_applied(&self, serials: &[(ShardId, u64)]) -> bool {
        serials.iter().all(|(shard, serial)| self.has_applied(*shard, *serial))
    }

    /// Sends each shard the commands that it has not applied, once for each of its leader epochs.
    pub fn send_commands(&mut self, catalog: &Catalog, out: &mut Envelopes) {
        for (&shard, queue) in &catalog.queues {
            let Some(view) = self.views.get_mut(usize::from(shard.0)) else { continue };
            let Some(leader_epoch) = view.status.and_then(|status| status.serving) else {
                continue;
            };
            let is_new = view.sent.0 != leader_epoch;
            let after = view.applied.max(if is_new { 0 } else { view.sent.1 });
            let commands: Vec<_> =
                queue.pending.iter().filter(|(serial, _)| *serial > after).cloned().collect();
            view.sent = (leader_epoch, commands.last().map_or(after, |(last, _)| *last));
            if !commands.is_empty() {
                out.tell_shard(shard, ShardMessage::Commands(leader_epoch, commands));
            }
        }
    }

    /// Tells each shard's new leader, or its stand-in, of every member.
    pub fn send_members(&mut self, groups: &Memberships, out: &mut Envelopes) {
        for (shard, view) in (0..).map(ShardId).zip(&mut self.views) {
            let leader_epoch = view.status.and_then(|status| {
                status.serving.or(status.stands_in.then_some(Lead::STAND_IN_EPOCH))
            });
            let before = std::mem::replace(&mut view.knows_members, leader_epoch);
            if leader_epoch.is_some() && leader_epoch != before {
                out.tell_shard(shard, ShardMessage::AllMembers(groups.members_on(shard)));
                for assignment in groups.assignments(shard) {
                    out.tell_shard(shard, ShardMessage::Assign(assignment));
                }
            }
        }
    }

    /// The last applied serial of each shard that has applied commands which the catalog still
    /// keeps.
    pub fn progress_beyond(&self, catalog: &Catalog) -> Vec<(ShardId, u64)> {
        let progress = catalog.queues.iter().filter_map(|(&shard, queue)| {
            let applied = self.views.get(usize::from(shard.0))?.applied;
            (applied >= queue.pending.front()?.0).then_some((shard, applied))
        });
        progress.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Edit;
    use crate::controller::fixtures::WELL;
    use crate::messages::internal::Envelope;
    use crate::shard::Command;

    const SHARD: ShardId = ShardId(0);

    #[test]
    fn a_command_goes_once_to_each_leader_epoch_until_it_is_applied() {
        let (mut views, mut catalog) = (ShardViews::new(1), Catalog::default());
        let route = catalog.place("orders", 1, 1).unwrap();
        let topic = route.topic;
        catalog.edit(Edit::Create { route, epoch: 1 });
        catalog.edit(Edit::Command(topic, Command::Purge(topic)));
        let mut sent = |serving, serial| {
            let mut out = Envelopes::default();
            views.on_status(SHARD, ShardStatus { serving, serial, ..WELL });
            views.send_commands(&catalog, &mut out);
            let serials = out.drain().flat_map(|envelope| match envelope {
                Envelope::Order(_, _, ShardMessage::Commands(_, commands)) => commands,
                other => panic!("{other:?}"),
            });
            serials.map(|(serial, _)| serial).collect::<Vec<_>>()
        };
        let rounds = [(None, 0), (Some(1), 0), (Some(1), 0), (Some(2), 1), (Some(3), 2)];
        let expected: [&[u64]; 5] = [&[], &[1, 2], &[], &[2], &[]];
        assert_eq!(rounds.map(|(leader_epoch, serial)| sent(leader_epoch, serial)), expected);
        assert_eq!(views.progress_beyond(&catalog), [(SHARD, 2)]);
    }

    #[test]
    fn a_shard_is_silent_after_two_seconds_of_ticks() {
        let mut views = ShardViews::new(1);
        views.on_status(SHARD, WELL);
        let is_heard = |_: &u64| {
            views.tick();
            views.fresh_status(SHARD).is_some()
        };
        assert_eq!((1..100).take_while(is_heard).last(), Some(STALLED_MS / TICK_MS - 1));
    }
}
