//! A replica owns no socket, clock or task. Its driver feeds it packets and ticks, then polls it,
//! and it passes those to its parts in the right order.

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use mortarmq_storage::disk::Disk;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Damage, HardState, Range, Reclaim, Result};
use raft::StateRole;
use raft::eraftpb::{Message, MessageType};

use super::appends::Appends;
use super::checkpoints::Checkpoints;
use super::configuration::Reconfiguration;
use super::disk_fit::DiskFit;
use super::election::{Election, ElectionPolicy};
use super::fetch_server::{FetchId, FetchServer};
use super::fetcher::{FetchAnswer, Fetcher};
use super::followers::Followers;
use super::log_repair::RepairStep;
use super::machine::Machine;
use super::node::{Packets, RaftNode};
use super::offer::Offer;
use super::open::{recover_alone, recover_among_peers};
use super::options::{ReplicaOptions, SALVAGE_TERMS};
use super::packet::{Packet, PeerMessage, RaftMessage};
use super::recovery::ReplicaRecovery;
use super::rejoin::AdmittedBy;
use super::repair::Repairs;
use super::store::from_raft;
use super::voters::GroupStatus;
use crate::cluster::Members;
use crate::model::clock::Clock;
use crate::model::{Now, TICK_MS};
use crate::reports::{Estimator, FollowerReport};

/// A write that takes this long marks its disk as stalled.
pub const STALLED_MS: u64 = 2000;

/// One node's replica of a Raft group. Its term, log and so on are read from its [`RaftNode`].
#[derive(derive_more::Deref)]
pub struct Replica {
    #[deref]
    node: RaftNode,
    appends: Appends,
    checkpoints: Checkpoints,
    disk_fit: DiskFit,
    election: Election,
    followers: Followers,
    reconfiguration: Reconfiguration,
    recovery: ReplicaRecovery,
    repairs: Repairs,
    fetcher: Fetcher,
    server: FetchServer,
    cache_bytes: u64,
    /// Until this entry is applied, stats may be lower than those shown before the restart.
    current_at: u64,
    /// Its term when it was opened, and whether it gave up entries then.
    opened: (u64, bool),
    /// The group's time.
    pub clock: Clock,
    pub outbox: Packets,
    /// How long appends take.
    pub sync_latency: Estimator,
}

impl Replica {
    /// Recovers a replica, and restores `machine` to its checkpoint.
    pub async fn open(
        disk: Rc<dyn Disk>,
        options: ReplicaOptions,
        machine: &mut impl Machine,
    ) -> Result<Self> {
        let (log, mut recovered, salvaged) = if options.members.nodes.len() > 1 {
            let (log, recovered) = recover_among_peers(disk, &options, machine).await?;
            (log, recovered, false)
        } else {
            recover_alone(disk, &options, machine).await?
        };
        let (remains, damage) = (recovered.remains.take(), std::mem::take(&mut recovered.damage));
        let (hard_state, stale_copy) = (recovered.hard_state, recovered.stale_copy);
        let node = RaftNode::new(options, log, recovered, machine);
        let mut replica = Self {
            appends: Appends::new(hard_state),
            checkpoints: Checkpoints::default(),
            disk_fit: DiskFit::new(),
            election: Election::default(),
            followers: Followers::default(),
            reconfiguration: Reconfiguration::default(),
            recovery: ReplicaRecovery::new(hard_state, remains, &node),
            repairs: Repairs::default(),
            fetcher: Fetcher::new(node.options.seed),
            server: FetchServer::default(),
            cache_bytes: 1 << 20,
            current_at: node.last_index(),
            opened: (hard_state.term, salvaged),
            clock: Clock::default(),
            outbox: Vec::new(),
            sync_latency: Estimator::default(),
            node,
        };
        if stale_copy {
            replica.request_checkpoint();
        }
        replica.repairs.start(damage, &replica.node, machine);
        if replica.configuration.voters.len() == 1 {
            replica.election.campaign(&mut replica.node, replica.recovery.has_vote());
        }
        Ok(replica)
    }

    /// Appends an entry and returns its index. See [`RaftNode::takes_proposals`].
    pub fn propose(&mut self, payload: Bytes) -> u64 {
        self.node.propose(payload)
    }

    /// How many salvages it knows of since it was opened. One on any node makes the term jump.
    pub fn salvages(&self) -> u64 {
        let (term, salvaged) = self.opened;
        u64::from(salvaged) + self.term().saturating_sub(term) / SALVAGE_TERMS
    }

    /// Whether its state is at least as new as any that this node showed before.
    pub fn is_current(&self) -> bool {
        self.recovery.has_vote() && self.applied() >= self.current_at.min(self.last_index())
    }

    /// Whether it has yet to win back its vote, or would lose it again by a restart.
    pub fn is_rejoining(&self) -> bool {
        !self.recovery.has_vote() || self.log().hard_state().rejoining
    }

    /// Whether clients keep its log busy.
    pub fn is_busy(&self) -> bool {
        self.server.pace.is_busy
    }

    /// Sets whether clients keep any log of its node busy.
    pub fn set_node_busy(&mut self, is_busy: bool) {
        self.server.pace.node_is_busy = is_busy;
    }

    /// The memory of the entries that are not applied, or that a follower still needs.
    pub fn entry_bytes(&self) -> u64 {
        self.raw.store().recent_bytes
    }

    /// Sets how much that may be. A follower's others are read from disk.
    pub fn set_cache_bytes(&mut self, bytes: u64) {
        self.cache_bytes = bytes;
        self.release_entries();
    }

    fn release_entries(&mut self) {
        let (applied, replicated) = (self.applied(), self.followers.replicated(&self.node));
        self.node.raw.mut_store().release(applied, replicated, self.cache_bytes);
    }

    /// The memory of the states that are on their way to the disk or to a peer.
    pub fn snapshot_bytes(&self) -> u64 {
        self.checkpoints.saving_bytes()
            + (self.followers.offered_bytes() + self.server.pinned_bytes()) as u64
    }

    /// Sets how much more it may write while it catches up, and how much more its node may.
    pub fn set_room(&mut self, own_bytes: u64, headroom_bytes: i64, node_lacks_room: bool) {
        self.disk_fit.node_lacks_room = node_lacks_room;
        let is_quiet = self.appends.is_empty() && !self.raw.has_ready();
        self.disk_fit.set_room(own_bytes, headroom_bytes, is_quiet);
    }

    /// Whether it is behind, and waits for room on its disk.
    pub fn lacks_room(&self) -> bool {
        self.disk_fit.lacks_room()
    }

    /// How many bytes of messages have to go before a voter that waits for room can catch up.
    pub fn excess_bytes(&self) -> u64 {
        self.followers.excess_bytes(&self.node)
    }

    /// Sets a newer member list, which must already be in the node's superblock.
    pub fn set_members(&mut self, members: Arc<Members>) {
        self.node.options.members = members;
    }

    /// Sets whether followers hear of each commit at once, rather than with the next entry or
    /// heartbeat.
    pub fn set_announcing(&mut self, announces: bool) {
        self.node.announces = announces;
        self.node.raw.skip_bcast_commit(!announces);
    }

    pub fn set_election_policy(&mut self, policy: ElectionPolicy) {
        if self.election.policy != policy {
            self.election.set_policy(policy);
            if !self.recovery.snapshot.is_installing() {
                self.election.seek_lead(&mut self.node, self.recovery.has_vote());
            }
        }
    }

    /// The follower that its policy has it hand over to, if that one is in sync.
    pub fn successor(&self) -> Option<u64> {
        self.election.successor(&self.node, &self.followers)
    }

    /// Whether a follower would have every entry within a moment, if no more came.
    pub fn is_close_behind(&self, id: u64) -> bool {
        self.followers.is_close_behind(id, &self.node)
    }

    /// Asks a follower to take over. It takes no proposals until that has happened or failed.
    pub fn hand_over(&mut self, successor: u64) {
        self.election.hand_over(successor, &mut self.node);
    }

    /// Whether its term began with a handover to it.
    pub fn took_over(&self) -> bool {
        self.election.asked_in.is_some_and(|term| term + 1 == self.term())
    }

    /// How long the oldest unfinished append has taken.
    pub fn stalled_ms(&self) -> u64 {
        self.appends.stalled_ms(self.now)
    }

    /// The group's status, if this replica leads and no configuration change is under way.
    pub fn group_status(&self) -> Option<GroupStatus> {
        self.reconfiguration.status(&self.node, &self.followers)
    }

    /// The voters that are in sync, the best first. One that is leaving comes last.
    pub fn successors(&self) -> impl Iterator<Item = u64> + use<> {
        self.followers.successors(&self.node)
    }

    /// Whether it leads, and some voter is away or behind.
    pub fn has_laggard(&self) -> bool {
        self.followers.has_laggard(&self.node)
    }

    /// Whether it leads, and has just heard from this follower.
    pub fn hears(&self, id: u64) -> bool {
        self.followers.hears(id, self.now)
    }

    /// Whether it leads, and has heard from this follower after some time.
    pub fn has_heard_since(&self, id: u64, since_ms: u64) -> bool {
        self.followers.heard_ms(id) > Some(since_ms)
    }

    pub fn follower_reports(&self) -> Vec<FollowerReport> {
        self.followers.reports(&self.node)
    }

    /// Reports damage, once, and has it repaired if there are peers.
    pub fn damaged(&mut self, damage: Damage) {
        self.repairs.report(damage, &self.node);
    }

    /// The items that are known to be unreadable here.
    pub fn damage(&self) -> impl Iterator<Item = Range> {
        self.repairs.damage()
    }

    /// The damaged items that no peer could give.
    pub fn damage_beyond_repair(&self) -> Vec<Range> {
        self.repairs.beyond_repair(&self.node)
    }

    /// Forgets the damage that no longer matters: no peer can give what is trimmed or deleted.
    pub fn review_damage(&mut self, machine: &impl Machine) {
        self.repairs.review(&self.node, machine);
    }

    /// Handles the result of a read, or of a write that nothing depends on yet. Damage, a full disk
    /// and transient errors give `None`.
    pub fn tolerate<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        self.repairs.tolerate(result, &self.node)
    }

    pub fn request_checkpoint(&mut self) {
        self.checkpoints.request();
    }

    /// Whether a checkpoint is due or under way.
    pub fn is_checkpointing(&self) -> bool {
        self.checkpoints.is_busy(self.now)
    }

    /// The policy for reclaiming space. If it is `urgent`, no entries are kept for followers.
    pub fn reclaim(&self, urgent: bool) -> Reclaim {
        let keep_index = if urgent { u64::MAX } else { self.followers.needed_from(&self.node) };
        Reclaim { keep_index, urgent, keep_incomplete: self.damage().next().is_some() }
    }

    /// Retires the files that hold no retained data. The next checkpoint removes them.
    pub fn retire_dead(&mut self, urgent: bool) {
        self.log().retire_dead(self.reclaim(urgent));
        if self.log().checkpoint_frees_room() {
            self.request_checkpoint();
        }
    }

    /// Begins a clean stop: a closing commit, then a checkpoint. Pass it no input after this.
    pub fn stop(&mut self) {
        self.checkpoints.stop();
    }

    pub fn is_stopped(&self) -> bool {
        self.checkpoints.is_stopping() && self.appends.is_empty() && !self.is_checkpointing()
    }

    #[cfg(feature = "sim")]
    pub fn describe(&self) -> String {
        let (damage, checkpointing) = (self.damage().collect::<Vec<_>>(), self.is_checkpointing());
        let (holdings, configuration) = (self.recovery.holdings(self), &self.configuration);
        format!(
            "{holdings:?}, damaged {damage:?}, checkpointing: {checkpointing}, {configuration:?}"
        )
    }

    pub fn receive(&mut self, from: u64, packet: Packet, now: Now) {
        self.node.now = now;
        if let Some(rejoin) = &mut self.recovery.rejoin {
            rejoin.heard_from(from);
        }
        let Packet { message, blobs } = packet;
        match message {
            PeerMessage::Receiving { term } if term == self.term() => {
                self.followers.mark_alive(from, &mut self.node)
            }
            PeerMessage::NoRoom { term, fitting_bytes } if term == self.term() => {
                self.followers.handle_no_room(from, fitting_bytes, &self.node)
            }
            PeerMessage::Raft(message, time_us) => {
                if let Some(time_us) = time_us {
                    self.clock.hear(time_us, now);
                }
                if let Some(message) = message.unpack(blobs, from, self.options.node_id) {
                    self.step(message);
                }
            }
            PeerMessage::Rejoin { nonce } => {
                self.track_leadership();
                self.followers.handle_rejoin(from, nonce, &mut self.node, &mut self.outbox);
            }
            PeerMessage::Admit { nonce, term, index } => {
                let repairing =
                    self.recovery.log_repair.as_mut().map(|repair| &mut repair.admission);
                if let Some(rejoin) = repairing.or(self.recovery.rejoin.as_mut()) {
                    rejoin.handle_admit(nonce, AdmittedBy { leader: from, term, index });
                }
            }
            PeerMessage::Offer { term, head } => {
                let offer = Offer { from, term: Some(term), head, state: Bytes::new() };
                if self.recovery.accepts_offer(&offer, &self.node, &mut self.outbox)
                    && self.needs(&offer)
                    && self.disk_fit.admits_snapshot(offer.message_bytes, &self.node)
                {
                    self.fetch_snapshot(offer, Vec::new());
                }
            }
            PeerMessage::Fetch { serial, want } => {
                self.server.asked.push((FetchId { peer: from, serial }, want))
            }
            PeerMessage::Fetched { serial, lost } => {
                self.fetcher.answered(from, serial, FetchAnswer { lost, blobs })
            }
            PeerMessage::Queued { serial } => self.fetcher.queued(from, serial),
            PeerMessage::Receiving { .. }
            | PeerMessage::NoRoom { .. }
            | PeerMessage::Heartbeat(..)
            | PeerMessage::Message
            | PeerMessage::Following(_)
            | PeerMessage::Lease { .. }
            | PeerMessage::Advertised(_) => {}
        }
    }

    /// Part of a long frame has come from a peer. Its heartbeats, or its answers to them, wait
    /// behind that frame, so its bytes count as a sign of life instead.
    pub fn receiving(&mut self, peer: u64, now: Now) {
        self.node.now = now;
        self.fetcher.set_patience(peer, true);
        self.followers.mark_alive(peer, &mut self.node);
        if self.raw.raft.state == StateRole::Follower && self.leader() == Some(peer) {
            self.node.raw.raft.election_elapsed = 0;
            // This acknowledges nothing, so it need not wait for a write.
            self.outbox.push((peer, PeerMessage::Receiving { term: self.node.term() }.into()));
        }
    }

    /// The link to a peer broke, so what was sent to it may be lost.
    pub fn link_lost(&mut self, peer: u64) {
        self.node.raw.report_unreachable(peer);
        self.fetcher.set_patience(peer, false);
    }

    /// There is no link to a peer any more.
    pub fn link_closed(&mut self, peer: u64) {
        self.election.link_closed(peer, &mut self.node);
    }

    fn step(&mut self, message: Message) {
        if let Some(log_repair) = &mut self.recovery.log_repair {
            let answer = log_repair.overhear(&message, &self.node);
            return self.send(answer);
        }
        if self.recovery.snapshot.is_installing() || !self.screen(&message) {
            return;
        }
        for entry in &message.entries {
            self.repairs.inspect(&from_raft(entry.clone()), &self.node);
        }
        let from = message.from;
        // Raft refuses only what it has no use for, such as an answer from a stranger.
        _ = self.node.raw.step(message);
        self.track_leadership();
        self.followers.heard_from(from, &mut self.node);
    }

    /// Whether a message may reach Raft.
    fn screen(&mut self, message: &Message) -> bool {
        match message.msg_type {
            MessageType::MsgHeartbeat | MessageType::MsgAppend => {
                self.recovery.accepts(message, &self.node, &mut self.outbox)
                    && (message.entries.is_empty() || self.disk_fit.admits(message, &self.node))
            }
            MessageType::MsgTimeoutNow => {
                self.election.asked_in = Some(message.term);
                self.election.may_stand(&self.node, self.recovery.has_vote())
            }
            _ => self.recovery.rejoin.is_none(),
        }
    }

    /// Whether a snapshot is of use. If the log has reached it already, says so to the leader.
    fn needs(&mut self, offer: &Offer) -> bool {
        if offer.term != Some(self.term()) {
            return offer.term.is_none();
        }
        let log = &self.raw.raft.raft_log;
        let reached = offer.index <= log.committed || log.match_term(offer.index, offer.index_term);
        if reached && offer.index <= log.persisted && self.appends.is_empty() {
            self.acknowledge(offer);
        }
        !reached
    }

    fn fetch_snapshot(&mut self, offer: Offer, spares: Vec<Batch>) {
        let (fetcher, allowance) = (self.fetcher.clone(), self.disk_fit.allowance.clone());
        self.recovery.snapshot.fetch(offer, spares, &self.node, fetcher, allowance);
        self.retire_dead(true);
    }

    fn acknowledge(&mut self, offer: &Offer) {
        self.disk_fit.end_wait();
        let (msg_type, to, index) = (MessageType::MsgAppendResponse, offer.from, offer.index);
        self.send(offer.term.map(|term| Message { msg_type, to, term, index, ..Message::new() }));
    }

    fn send(&mut self, messages: impl IntoIterator<Item = Message>) {
        use MessageType::{MsgHeartbeat, MsgRequestPreVoteResponse, MsgRequestVoteResponse};
        for message in messages {
            // A node that has just started must learn the time before it can lead, so votes carry
            // it too.
            let tells_time = matches!(
                message.msg_type,
                MsgHeartbeat | MsgRequestPreVoteResponse | MsgRequestVoteResponse
            );
            let (to, time_us) = (message.to, self.clock.tell(self.now).filter(|_| tells_time));
            if message.msg_type == MessageType::MsgHeartbeatResponse
                && self.disk_fit.is_waiting(self.now.ms())
                && self.recovery.snapshot.is_idle()
            {
                let (term, fitting_bytes) = (message.term, self.disk_fit.fitting_bytes(&self.node));
                self.outbox.push((to, PeerMessage::NoRoom { term, fitting_bytes }.into()));
            } else if !self.followers.awaits_admission(to) {
                self.outbox.extend(RaftMessage::pack(message, time_us).map(|packet| (to, packet)));
            }
        }
    }

    /// Does the periodic work. Call it every [`TICK_MS`], and never to catch up.
    pub fn tick(&mut self, now: Now) {
        (self.node.now, self.node.ticks) = (now, self.node.ticks + 1);
        self.reconfiguration.tick();
        self.fetcher.tick();
        if self.disk_fit.tick(&self.node) {
            // A majority has gone on without those files.
            self.repairs.remove_aside(&self.node);
        }
        if !self.recovery.snapshot.is_installing() {
            let (has_vote, idle_ms) = (self.recovery.has_vote(), self.appends.idle_ms(now));
            self.election.tick(&mut self.node, has_vote);
            if idle_ms >= TICK_MS {
                // A write also makes the log move on from a segment that is too large.
                self.close_log(self.log().is_oversized());
            }
            self.checkpoints.tick(idle_ms, &self.node);
        }
        self.followers.tick(now);
        self.server.tick(&self.node, &mut self.followers, &mut self.outbox);
        self.recovery.tick(&self.node, &self.fetcher);
        if self.recovery.snapshot.is_idle() {
            self.repairs.tick(&self.node, &self.fetcher);
        }
    }

    /// Does all that can be done without waiting. An error is a failed disk, and ends the replica.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        now: Now,
        machine: &mut impl Machine,
    ) -> Result<()> {
        self.node.now = now;
        loop {
            self.advance_log_repair();
            self.poll_appends(context)?;
            if !self.recovery.snapshot.is_installing() {
                self.track_leadership();
                self.followers.grant_admissions(&mut self.node, &mut self.outbox);
                self.followers.offer_snapshots(&self.node, machine, &mut self.outbox);
                self.reconfiguration.advance(&mut self.node, &self.followers);
                let ReplicaRecovery { rejoin, log_repair, .. } = &mut self.recovery;
                if log_repair.is_none()
                    && rejoin.take_if(|rejoin| rejoin.finish(&mut self.node)).is_some()
                {
                    self.repairs.remove_aside(&self.node);
                }
            }
            self.server.serve(&mut self.node, &self.recovery, &mut self.followers, machine);
            while self.poll_transfers(context, machine)? {}
            if !self.raw.has_ready() {
                return self.poll_checkpoints(context, machine);
            }
            self.take_ready(machine)?;
        }
    }

    fn poll_appends(&mut self, context: &mut Context<'_>) -> Result<()> {
        let released = self.appends.poll(context, &mut self.node, &mut self.sync_latency)?;
        self.send(released);
        Ok(())
    }

    fn take_ready(&mut self, machine: &mut impl Machine) -> Result<()> {
        let mut ready = self.node.raw.ready();
        // A leader sends while it writes. Its own copy counts only once that write is durable.
        self.send(ready.take_messages());
        let entries: Vec<_> = ready.take_entries().into_iter().map(from_raft).collect();
        entries.iter().for_each(|entry| self.node.raw.mut_store().push(entry.clone()));
        if !entries.is_empty() {
            self.server.pace.appended(entries.iter().map(|entry| entry.payload.len()).sum());
            // With a leader's entries coming, what was fetched for a snapshot is of no more use.
            if self.recovery.snapshot.is_idle() {
                drop(self.log().take_fetched());
            }
        }
        if ready.must_sync() {
            self.appends.append(entries, self.hard_state(), &self.node);
        }
        self.appends.hold(ready.number(), ready.take_persisted_messages());
        let committed = ready.take_committed_entries();
        self.node.raw.advance_append_async(ready);

        for entry in committed.into_iter().map(from_raft) {
            if self.node.apply(&entry, self.repairs.is_suspect(&entry), machine)? {
                self.reconfiguration.applied(&self.node);
                self.followers.track_configuration(&self.node);
            }
        }
        self.node.raw.advance_apply_to(self.node.applied());
        self.release_entries();
        Ok(())
    }

    /// Moves on the work that waits for peers or for reads. Returns whether more may follow at once.
    fn poll_transfers(
        &mut self,
        context: &mut Context<'_>,
        machine: &mut impl Machine,
    ) -> Result<bool> {
        if self.recovery.snapshot.is_installing()
            && self.is_quiet()
            && let Some((offer, packs)) = self.recovery.snapshot.take_fetched()
            && self.needs(&offer)
        {
            let hard_state = self.hard_state();
            self.recovery.snapshot.install((offer, packs), hard_state, &mut self.node, machine)?;
            self.repairs.start(Vec::new(), &self.node, machine);
        }
        let Self { node, followers, server, repairs, outbox, .. } = self;
        let mut goes_on = server.poll(context, node, followers, repairs, outbox)?;
        if let Poll::Ready(installed) = self.recovery.snapshot.poll(context, node, repairs)? {
            goes_on = true;
            if let Some(offer) = installed {
                self.acknowledge(&offer);
            }
        }
        let hard_state = self.hard_state();
        if let Some(log_repair) = &mut self.recovery.log_repair
            && let Some((offer, spares)) =
                log_repair.poll(context, &self.node, hard_state, &mut self.outbox)
        {
            goes_on = true;
            self.fetch_snapshot(offer, spares);
        }
        if self.repairs.poll(context, &self.node)? {
            self.request_checkpoint();
        }
        self.fetcher.take_requests(&mut self.outbox);
        Ok(goes_on)
    }

    fn advance_log_repair(&mut self) {
        let may = self.recovery.log_repair.is_some()
            && self.is_quiet()
            && !self.checkpoints.is_stopping();
        let Some(log_repair) = self.recovery.log_repair.as_mut().filter(|_| may) else { return };
        match log_repair.advance(&mut self.node, &mut self.checkpoints) {
            Some(RepairStep::Append(entries, rejoin)) => {
                self.recovery.rejoin = rejoin;
                self.current_at = self.applied() + entries.len() as u64;
                entries.iter().for_each(|entry| self.repairs.inspect(entry, &self.node));
                self.appends.append(entries, self.hard_state(), &self.node);
            }
            Some(RepairStep::Done) => self.recovery.log_repair = None,
            None => {}
        }
    }

    fn poll_checkpoints(
        &mut self,
        context: &mut Context<'_>,
        machine: &impl Machine,
    ) -> Result<()> {
        self.checkpoints.poll_watch(context, &self.node, &mut self.repairs)?;
        let (installing, stopping) =
            (self.recovery.snapshot.is_installing(), self.checkpoints.is_stopping());
        let rejoined = self.appends.wrote_rejoining() && self.recovery.rejoin.is_none();
        if (stopping || rejoined) && !installing && self.close_log(false) {
            self.poll_appends(context)?;
        }
        let waits = installing || (stopping && !self.appends.is_empty());
        self.checkpoints.poll(context, waits, &self.node, &mut self.repairs, machine)
    }

    fn close_log(&mut self, is_forced: bool) -> bool {
        self.recovery.log_repair.is_none()
            && self.appends.close(self.hard_state(), is_forced, &self.node)
    }

    fn track_leadership(&mut self) {
        if self.followers.track_leadership(&self.node) {
            self.reconfiguration.leadership_changed();
        }
    }

    /// Whether nothing is being written, so that the log can be changed as a whole.
    fn is_quiet(&self) -> bool {
        self.appends.is_empty() && !self.raw.has_ready() && !self.checkpoints.is_saving()
    }

    fn hard_state(&self) -> HardState {
        self.node.hard_state(self.recovery.rejoin.is_some())
    }
}
