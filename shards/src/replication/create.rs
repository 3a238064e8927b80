//! Makes the log that a new replica starts from.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::task::Poll;

use mortarmq_storage::disk::Disk;
use mortarmq_storage::{Entry, HardState, Log, OnDamage, Result};

use super::Replica;
use super::machine::Machine;
use super::options::ReplicaOptions;
use super::voters::Configuration;

impl Replica {
    /// Makes a log when the cluster is bootstrapped. Afterwards, a missing log is a lost one.
    pub async fn create(disk: Rc<dyn Disk>, options: &ReplicaOptions) -> Result<()> {
        let (log, recovered) = Log::open(disk, options.log(OnDamage::Refuse)).await?;
        log.checkpoint(recovered.state).await
    }

    /// Makes the log of a shard that a running cluster adds. Each of its first voters writes the
    /// same first entry, which names them all.
    pub async fn found(
        disk: Rc<dyn Disk>,
        options: &ReplicaOptions,
        voters: BTreeSet<u64>,
        machine: &mut impl Machine,
    ) -> Result<()> {
        let (log, _) = Log::open(disk, options.log(OnDamage::Refuse)).await?;
        let entry = Entry {
            index: 1,
            term: 1,
            payload: Configuration { voters, ..Configuration::default() }.payload(),
        };
        log.append(vec![entry.clone()], HardState { term: 1, commit: 1, ..HardState::default() });
        while log.pending_appends() > 0 {
            std::future::poll_fn(|context| match log.poll_durable(context) {
                Ok(0) => Poll::Pending,
                done => Poll::Ready(done),
            })
            .await?;
        }
        log.apply(entry.index);
        machine.apply(&entry, &log, false)?;
        log.checkpoint(machine.save()).await
    }
}
