//! Raises a data directory of an earlier format, once a majority of the members run this release.
//!
//! Only the superblock changes here. From then on older releases refuse the directory. The logs are
//! read as they are, and whatever is added to them is of the new format.

use std::time::Duration;

use mortarmq_storage::FORMAT;

use super::core::Core;
use super::error::NodeError;
use super::peers;
use super::timer::sleep;

const PAUSE: Duration = Duration::from_millis(25);
/// How many rounds pass between two lines in the log.
const QUIET_ROUNDS: u64 = 400;

pub(super) async fn run(core: &Core) -> Result<(), NodeError> {
    let shared = &core.shared;
    let from = shared.superblock().format;
    if from == FORMAT {
        return Ok(());
    }
    for round in 0u64.. {
        // Only a node of this format answers.
        let hellos = peers::inquire(core).await;
        let (superblock, members) = (shared.superblock(), shared.members());
        let runs_this = |id: &u64| {
            *id == superblock.node_id || hellos.iter().flatten().any(|hello| hello.from == *id)
        };
        // A node that is still joining has no vote, so the others could go on without it.
        let (ready, awaited): (Vec<_>, Vec<_>) = members.voters().into_iter().partition(runs_this);
        if ready.len() > awaited.len() {
            break;
        }
        if round.is_multiple_of(QUIET_ROUNDS) {
            tracing::warn!(
                "data_dir has format {from}, and is left as it is until a majority of the members run \
                 this release; waiting for {} of the nodes {awaited:?}. Restart them with this binary, \
                 or this node with its old one",
                (awaited.len() - ready.len()) / 2 + 1
            );
        }
        sleep(PAUSE).await;
    }
    shared.change_superblock(|superblock| superblock.format = FORMAT)?;
    tracing::info!(
        "raised data_dir from format {from} to {FORMAT}; earlier releases now refuse it"
    );
    Ok(())
}
