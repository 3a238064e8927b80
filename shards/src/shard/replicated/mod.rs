//! Joins a shard to its replica and its disk. The runtime and the simulator both drive this.

mod reporting;
mod timekeeping;

use std::rc::Rc;
use std::task::Context;

use bytes::Bytes;
use mortarmq_storage::disk::Disk;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Boundary, Entry, Error, Log, Range, Result};

use super::Shard;
use super::housekeeping::Housekeeping;
use super::loading::Read;
use crate::mail::driver::{Driver, Outbox};
use crate::mail::internal::{Figures, FromShard, Inventory, NodeStatus, ShardMail, ShardStatus};
use crate::mail::{Query, QueryAnswer};
use crate::model::{ElectionPolicy, Health, Level, Now, Policy, Refusal, ShardId};
use crate::replica::{Background, Machine, Replica, ReplicaOptions, Tasks};
use crate::state::ShardState;
use crate::stored::peer::Packet;

/// An entry this large is proposed without waiting for the write before it.
const ENTRY_BYTES: usize = 512 << 10;
const WRITES_MAX: usize = 4;

impl Machine for Shard {
    fn apply(&mut self, entry: &Entry, log: &Log, suspect: bool) -> Result<()> {
        self.apply_entry(entry, log, suspect)
    }

    fn save(&self) -> Bytes {
        self.state.encode()
    }

    fn restore(&mut self, state: &[u8]) -> Option<()> {
        ShardState::decode(state).map(|state| self.replace_state(state))
    }

    fn level(&self) -> Level {
        self.state.level
    }

    fn misses(&self, range: &Range) -> bool {
        self.wants(range)
    }
}

enum Done {
    Read(Read, Result<Vec<Batch>>),
    Located(u64, Result<Boundary>),
    Surveyed(u64, Box<Figures>),
}

/// A shard at work.
pub struct ShardDriver {
    shard: Shard,
    replica: Replica,
    node_id: u64,
    core: usize,
    /// The time by the node's own clocks.
    now: Now,
    /// The last time that it wrote down.
    recorded_us: u64,
    background: Background,
    /// The term in which the shard believes that it leads.
    term: Option<u64>,
    steer: NodeStatus,
    tasks: Tasks<Done>,
    housekeeping: Housekeeping,
    tick_ms: u64,
    /// The size of the files when it was last measured, and what has been proposed since.
    disk_bytes: (u64, u64),
    disk_free_bytes: u64,
    pulse: Option<(ShardStatus, u64)>,
    stopping: bool,
    stopped: bool,
}

impl ShardDriver {
    /// Recovers a shard, which is one of `shards` and runs on CPU `core`.
    pub async fn open(
        disk: Rc<dyn Disk>,
        options: ReplicaOptions,
        (id, shards): (ShardId, u16),
        policy: Policy,
        core: usize,
    ) -> Result<Self> {
        let mut shard = Shard::new(id, policy, policy.shard_bytes(shards), options.seed);
        let (background, node_id) = (options.background.clone(), options.node_id);
        let replica = Replica::open(disk, options, &mut shard).await?;
        Ok(Self {
            disk_bytes: (replica.log().disk_bytes(), 0),
            disk_free_bytes: replica.log().disk().free_bytes()?,
            shard,
            replica,
            node_id,
            core,
            now: Now::default(),
            recorded_us: 0,
            background,
            term: None,
            steer: NodeStatus {
                health: Health::STARTING,
                election_policy: ElectionPolicy::Any,
                disk_limit_bytes: 0,
                early_trim_bytes: 0,
            },
            tasks: Tasks::default(),
            housekeeping: Housekeeping::default(),
            tick_ms: 0,
            pulse: None,
            stopping: false,
            stopped: false,
        })
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn parts(&self) -> (&Replica, &Shard) {
        (&self.replica, &self.shard)
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn replica_mut(&mut self) -> &mut Replica {
        &mut self.replica
    }

    fn tick(&mut self, now: Now) -> Result<()> {
        self.tick_ms = now.next_tick_ms();
        self.replica.tick(self.now);
        self.record_step();
        let (shard, replica) = (&mut self.shard, &mut self.replica);
        self.housekeeping.tick(shard, replica, self.steer.early_trim_bytes, &self.background, now);
        replica.review_damage(shard);
        self.disk_bytes = (self.replica.log().disk_bytes(), 0);
        // An error is no figure: taken for a full disk, it would stop the other nodes too.
        let free_bytes = self.replica.log().disk().free_bytes();
        self.disk_free_bytes = self.replica.tolerate(free_bytes)?.unwrap_or(self.disk_free_bytes);
        Ok(())
    }

    /// Keeps the shard's idea of who leads in step with Raft's. It must run before every apply, or
    /// another leader's entry could pass for one that the shard waits for.
    fn follow_leadership(&mut self) {
        let term = self.replica.leading();
        if self.term != term {
            if std::mem::replace(&mut self.term, term).is_some() {
                self.shard.step_down();
            }
            if let Some(term) = term {
                self.take_over_clock();
                self.shard.lead(term);
            }
        }
    }

    /// Proposes what is staged, if that is better than to let more gather. There is no timer: a
    /// write starts as soon as the one before it has ended.
    fn propose(&mut self, urgent: bool) -> bool {
        let (writes, unapplied) = (self.replica.writes_in_flight(), self.replica.unapplied());
        let full = self.shard.staged_bytes() >= ENTRY_BYTES;
        let due = urgent || (writes == 0 && unapplied < 2) || (full && writes < WRITES_MAX);
        if !due
            || self.term.is_none()
            || !self.shard.has_staged()
            || !self.replica.takes_proposals()
        {
            return false;
        }
        self.record_time();
        self.shard.flush(|payload| {
            self.disk_bytes.1 += payload.len() as u64;
            self.replica.propose(payload)
        });
        if self.disk_bytes.0 + self.disk_bytes.1 >= self.steer.disk_limit_bytes {
            self.disk_bytes = (self.replica.log().disk_bytes(), 0);
        }
        true
    }

    fn start_reads(&mut self) -> bool {
        let before = self.tasks.len();
        while let Some(read) = self.shard.next_read() {
            let batches =
                self.replica.log().read(read.partition.stream(), read.from, read.max_bytes);
            self.tasks.push(self.background.run(async move { Done::Read(read, batches.await) }));
        }
        self.tasks.len() > before
    }

    fn finish(&mut self, done: Done) -> Result<()> {
        match done {
            Done::Read(read, batches) => {
                let last = self.shard.state.partitions.get(&read.partition).map_or(0, |p| p.last);
                let batches = batches.and_then(|batches| self.check_end(read, last, batches));
                let lost = match &batches {
                    Err(Error::Corrupt(damage)) => damage.items.map(|lost| (lost.first, lost.last)),
                    _ => None,
                };
                let batches = self.replica.tolerate(batches)?;
                self.shard.loaded(read, batches.ok_or(lost));
            }
            Done::Located(ticket, boundary) => {
                let next = match self.replica.tolerate(boundary)? {
                    Some(Boundary { unknown: Some(gap), .. }) if self.shard.wants(&gap) => {
                        self.replica.damaged(self.replica.log().gap(gap));
                        Err(Refusal::Damaged(gap.first, gap.last))
                    }
                    Some(Boundary { last, .. }) => Ok(QueryAnswer::Next(last + 1)),
                    None => Err(Refusal::Busy),
                };
                self.shard.tell(FromShard::QueryResult(ticket, next));
            }
            Done::Surveyed(ticket, figures) => self.shard.tell(FromShard::Figures(ticket, figures)),
        }
        Ok(())
    }

    /// After a salvage, the ledgers can know of last messages that the log never saw.
    fn check_end(&self, read: Read, last: u64, batches: Vec<Batch>) -> Result<Vec<Batch>> {
        let (stream, log) = (read.partition.stream(), self.replica.log());
        if batches.is_empty() && log.last(stream) < last {
            return Err(Error::Corrupt(log.gap(Range {
                stream,
                first: log.last(stream) + 1,
                last,
            })));
        }
        Ok(batches)
    }
}

impl Driver for ShardDriver {
    type Mail = ShardMail;

    fn handle(&mut self, mail: ShardMail, now: Now) {
        let now = self.set_time(now);
        self.follow_leadership();
        match mail {
            ShardMail::NodeStatus(steer) => {
                self.steer = steer;
                self.shard.set_health(steer.health);
                // A hand-over takes no more entries, and these would otherwise have to be refused.
                self.propose(steer.election_policy != ElectionPolicy::Lead);
                self.replica.set_election_policy(steer.election_policy);
            }
            ShardMail::Collect(ticket, scope) => self.survey(ticket, scope, now),
            ShardMail::Query(ticket, partition, Query::Locate(time_us)) => {
                let log = self.replica.log().clone();
                let time_us = time_us.saturating_add_signed(self.replica.clock.ahead_us());
                let locate = async move {
                    // Messages can be appended while the index is read.
                    let before = log.before(partition.stream(), time_us, now.unix_us + 60_000_000);
                    Done::Located(ticket, before.await)
                };
                self.tasks.push(self.background.run(locate));
            }
            ShardMail::Inventory(ticket) => {
                let ShardState { serial, level, ref topics, ref groups, .. } = self.shard.state;
                let (topics, groups) = (topics.clone(), groups.clone());
                let salvages = self.replica.salvages();
                let inventory = Inventory {
                    serial,
                    level,
                    topics,
                    strays: self.shard.state.strays(),
                    groups,
                    salvages,
                };
                self.shard.tell(FromShard::Inventory(ticket, Box::new(inventory)));
            }
            ShardMail::Stop => {
                self.propose(true);
                self.stopping = true;
                self.replica.stop();
            }
            mail => {
                if matches!(mail, ShardMail::Commands(..)) {
                    self.shard.damaged = self.replica.damage_beyond_repair();
                }
                self.shard.gate_closed = self.disk_bytes.0 >= self.steer.disk_limit_bytes;
                self.shard.handle(mail);
                if self.shard.staged_bytes() >= ENTRY_BYTES {
                    self.propose(self.shard.staged_bytes() >= 4 * ENTRY_BYTES);
                }
            }
        }
    }

    fn receive(&mut self, from: u64, packet: Packet, now: Now) {
        if !self.stopping {
            self.replica.receive(from, packet, now);
        }
    }

    fn receiving(&mut self, from: u64, now: Now) {
        if !self.stopping {
            self.replica.receiving(from, now);
        }
    }

    fn link_lost(&mut self, peer: u64) {
        self.replica.link_lost(peer);
    }

    fn poll(&mut self, context: &mut Context<'_>, now: Now, outbox: &mut Outbox) -> Result<()> {
        let now = self.set_time(now);
        if now.ms() >= self.tick_ms && !self.stopping {
            self.tick(now)?;
        }
        loop {
            self.follow_leadership();
            self.replica.poll(context, self.now, &mut self.shard)?;
            self.follow_leadership();
            if self.stopping {
                break;
            }
            self.housekeeping.poll(context, &mut self.shard, &mut self.replica, now)?;
            self.tasks.poll(context).into_iter().try_for_each(|done| self.finish(done))?;
            self.shard.gate_closed = self.disk_bytes.0 >= self.steer.disk_limit_bytes;
            self.shard.resume();
            if !(self.start_reads() | self.propose(false)) {
                break;
            }
        }
        self.send_pulse(now);
        if self.stopping && self.replica.is_stopped() && !std::mem::replace(&mut self.stopped, true)
        {
            self.shard.tell(FromShard::Stopped);
        }
        self.label_times();
        outbox.mail.append(&mut self.shard.outbox);
        outbox.packets.append(&mut self.replica.outbox);
        Ok(())
    }

    fn due_ms(&self) -> u64 {
        if self.stopping {
            return u64::MAX / 1000;
        }
        self.shard.due_ms().map_or(self.tick_ms, |due_ms| due_ms.min(self.tick_ms))
    }

    fn is_stopped(&self) -> bool {
        self.stopped
    }
}
