//! Makes the catalog and the shards agree again after a salvage has lost entries of either.
//!
//! A leader compares them before it takes any change, since it cannot know what other nodes have
//! salvaged.

mod diff;

use std::collections::BTreeMap;

use self::diff::{catalog_edits, shard_commands};
use super::log::CatalogLog;
use crate::controller::{Envelopes, ShardViews};
use crate::messages::{Inventory, ShardMessage};
use crate::model::ShardId;
use crate::replication::SALVAGE_TERMS;

#[derive(Default)]
pub struct Reconciler {
    /// The catalog's term and each shard's leader epoch, as of which `stage` holds.
    epochs: Vec<u64>,
    stage: ReconcileStage,
}

#[derive(Default)]
enum ReconcileStage {
    #[default]
    Due,
    /// Until these shards have committed the commands with these serials.
    Waiting(Vec<(ShardId, u64)>),
    /// The inventories with this correlation id.
    Gathering(u64, BTreeMap<ShardId, Inventory>),
    Done,
}

impl Reconciler {
    pub fn is_done(&self) -> bool {
        matches!(self.stage, ReconcileStage::Done)
    }

    pub fn on_inventory(&mut self, shard: ShardId, correlation_id: u64, inventory: Inventory) {
        if let ReconcileStage::Gathering(wanted, all) = &mut self.stage
            && *wanted == correlation_id
        {
            all.insert(shard, inventory);
        }
    }

    /// Goes as far as it can. Any new term or leader epoch makes it start again.
    pub fn advance(&mut self, log: &mut CatalogLog, shards: &ShardViews, out: &mut Envelopes) {
        let leader_epochs = shards.ids().map(|shard| shards.status(shard)?.serving);
        let epochs = [log.replica.leading()].into_iter().chain(leader_epochs);
        let epochs = epochs.map(Option::unwrap_or_default);
        if !epochs.clone().eq(self.epochs.iter().copied()) {
            (self.epochs, self.stage) = (epochs.collect(), ReconcileStage::Due);
        }
        while !self.is_done() && !self.epochs.contains(&0) && log.takes_edits() {
            self.stage = match std::mem::take(&mut self.stage) {
                ReconcileStage::Due => {
                    ReconcileStage::Waiting(log.catalog().outstanding(shards.ids()))
                }
                ReconcileStage::Waiting(serials) if shards.have_applied(&serials) => {
                    let correlation_id = out.correlation_id();
                    for shard in shards.ids() {
                        out.tell_shard(shard, ShardMessage::Inventory(correlation_id));
                    }
                    ReconcileStage::Gathering(correlation_id, BTreeMap::new())
                }
                ReconcileStage::Gathering(_, all) if all.len() == usize::from(shards.count()) => {
                    self.compare(&all, log, out)
                }
                waiting => return self.stage = waiting,
            };
        }
    }

    fn compare(
        &mut self,
        shards: &BTreeMap<ShardId, Inventory>,
        log: &mut CatalogLog,
        out: &mut Envelopes,
    ) -> ReconcileStage {
        let salvages: u64 = shards.values().map(|inventory| inventory.salvages).sum();
        // A cluster that was forced from an empty catalog had no ids to jump from.
        let is_reborn = log.replica.term() > SALVAGE_TERMS && log.catalog().last_dlq.0.0 == 0;
        let must_skip = log.count_salvages(log.replica.salvages() + salvages) || is_reborn;
        let edits = catalog_edits(log.catalog(), shards, must_skip, log.replica.term());
        if !edits.is_empty() {
            log.propose(&edits);
            return ReconcileStage::Due;
        }
        let mut serials = Vec::new();
        for (&shard, inventory) in shards {
            let commands = shard_commands(log.catalog(), shard, inventory);
            if !commands.is_empty() {
                tracing::warn!(
                    shard = shard.0,
                    "this shard lost some of the catalog's commands; repeating them"
                );
                serials.push((shard, inventory.serial + commands.len() as u64));
                let leader_epoch = self.epochs[usize::from(shard.0) + 1];
                let commands = (inventory.serial + 1..).zip(commands).collect();
                out.tell_shard(shard, ShardMessage::Commands(leader_epoch, commands));
            }
        }
        if serials.is_empty() { ReconcileStage::Done } else { ReconcileStage::Waiting(serials) }
    }
}
