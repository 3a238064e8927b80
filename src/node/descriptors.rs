//! Works out how many file descriptors the node has.

use mortarmq_shards::runtime::descriptors::Descriptors;
use mortarmq_shards::runtime::{NodeError, host};
use mortarmq_shards::stored::superblock::Superblock;
use nix::sys::resource::Resource;

use crate::config::Config;

/// Raises the limit on descriptors as far as it goes. Returns that budget, and the number of shards
/// that must fit in it.
pub fn descriptors(config: &Config) -> Result<(Descriptors, u16), NodeError> {
    let (cores, admin_core) = config.cpus();
    let superblock = Superblock::read(&config.data_dir)?.map(|(superblock, _)| superblock);
    let identity = superblock.as_ref().and_then(|superblock| superblock.phase.identity());
    // A node that takes peers is likely to have two soon.
    let least = if config.peer_listener().is_some() { 3 } else { 1 };
    let members =
        superblock.map_or(config.peers.len(), |superblock| superblock.member_count()).max(least);
    let shards = identity.map_or(config.first_shards(cores.len()), |identity| identity.shards);
    let descriptors = Descriptors {
        limit: host::raise_limit(Resource::RLIMIT_NOFILE),
        executors: cores.len() as u64 + u64::from(!cores.contains(&admin_core)),
        peers: members as u64 - 1,
    };
    Ok((descriptors, shards))
}
