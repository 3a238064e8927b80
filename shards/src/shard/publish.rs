//! Carries out a connection's publishes and verdicts, in order.

use super::Shard;
use super::answers::Unanswered;
use super::staging::Staging;
use crate::mail::{Disposition, Op, Outcome, Publish, Requests};
use crate::model::Refusal;
use crate::state::{LaneKey, Lookup};

impl Shard {
    pub(super) fn execute(&mut self, requests: Requests) {
        let Requests { connection, ops, contents } = requests;
        let (refusal, mut fenced) = (self.write_refusal(), self.fences.has(connection));
        let (mut outcomes, mut contents) = (Vec::with_capacity(ops.len()), contents.as_slice());
        let mut repeats = false;
        for op in &ops {
            outcomes.push(match op {
                Op::Disposition(settle) => {
                    self.settle(settle).map_or_else(Outcome::Refused, |()| Outcome::Recorded)
                }
                Op::Publish(publish) => {
                    let content;
                    (content, contents) = contents.split_at(publish.content_bytes as usize);
                    let passed = match refusal {
                        Some(refusal) => Err(refusal),
                        None if fenced => self.fences.pass(connection, publish),
                        None => Ok(()),
                    };
                    match passed.and_then(|()| self.publish(publish, content, &mut repeats)) {
                        Ok(outcome) => outcome,
                        Err(refusal) => {
                            if refusal.is_fencing() {
                                self.fences.raise(connection, publish);
                                fenced = true;
                            }
                            Outcome::Refused(refusal)
                        }
                    }
                }
            });
        }
        self.review_lanes();
        self.await_commit(Unanswered { connection, ops, outcomes, repeats });
    }

    /// Until [`super::answers`] completes it, a new message's `commit_sequence` is the number of its
    /// slot, and a repeated one's `sequence` may be 0.
    #[inline]
    fn publish(
        &mut self,
        publish: &Publish,
        content: &[u8],
        repeats: &mut bool,
    ) -> Result<Outcome, Refusal> {
        let &Publish { partition: id, origin, .. } = publish;
        let partition = || self.state.partitions.get(&id);
        let tip = Staging::tip(&mut self.staging.tips, id, || Some(partition()?.last));
        let tip = tip.ok_or(Refusal::UnknownTopic)?;
        if origin.producer != 0 {
            let window = || partition()?.producers.get(&origin.producer);
            match tip.highest(origin.producer, || window()?.highest()) {
                Some(highest) if origin.seq > highest => {}
                Some(_) => {
                    *repeats = true;
                    let committed = window().filter(|window| window.highest() >= Some(origin.seq));
                    let sequence =
                        committed.map_or(Ok(0), |window| found(window.lookup(origin.seq)))?;
                    return Ok(Outcome::Stored {
                        sequence,
                        commit_sequence: 0,
                        deduplicated: true,
                    });
                }
                None if self.state.producer_bytes >= self.budget_bytes => {
                    return Err(Refusal::TooManyProducers);
                }
                None => {}
            }
        }
        let (sequence, slot) = self.staging.slots.push(id, tip, origin, content);
        Ok(Outcome::Stored { sequence, commit_sequence: slot.into(), deduplicated: false })
    }

    #[inline]
    fn settle(&mut self, settle: &Disposition) -> Result<(), Refusal> {
        let key = LaneKey { partition: settle.partition, group: settle.group };
        let commit_refusal = self.commit_refusal();
        let Some(lane) = self.lanes.get_mut(&key) else {
            return Err(commit_refusal.unwrap_or(Refusal::StaleOwner));
        };
        lane.touch(&mut self.touched);
        lane.judge(settle, &mut self.context)?;
        commit_refusal.map_or(Ok(()), Err)
    }
}

pub(super) fn found(lookup: Lookup) -> Result<u64, Refusal> {
    match lookup {
        Lookup::Stored(sequence) => Ok(sequence),
        Lookup::Gap => Err(Refusal::SeqGap),
        Lookup::Expired => Err(Refusal::SeqExpired),
    }
}
