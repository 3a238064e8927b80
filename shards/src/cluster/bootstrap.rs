//! How blank nodes become a cluster, and how a blank node finds the cluster that it was part of.
//!
//! The lowest node proposes an identity, every node records it, and only then does any vote. So a
//! blank node whose peers are not bootstrapped has never voted. One that finds a bootstrapped peer
//! may have lost its data, and has to rejoin.

use serde::{Deserialize, Serialize};

/// What the nodes of a cluster share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Random, chosen when it is bootstrapped.
    pub cluster_id: u64,
    pub shards: u16,
    /// The policy for leaders, until a list of members says otherwise.
    pub spreads_leaders: bool,
}

/// How far a node is through bootstrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Default)]
pub enum Phase {
    /// It has recorded nothing.
    #[default]
    Blank,
    /// It has recorded an identity, but has not voted.
    Proposed(Identity),
    /// It takes part in Raft.
    Bootstrapped(Identity),
}

impl Phase {
    pub fn identity(self) -> Option<Identity> {
        match self {
            Self::Blank => None,
            Self::Proposed(identity) | Self::Bootstrapped(identity) => Some(identity),
        }
    }
}

/// The phase to record next. `peers` has the phase of each other node that answered, lowest node
/// first, and `own_proposal` is set on the lowest node of all.
pub fn next(current: Phase, peers: &[Option<Phase>], own_proposal: Option<Identity>) -> Phase {
    let bootstrapped = peers.iter().find(|peer| matches!(peer, Some(Phase::Bootstrapped(_))));
    match (current, bootstrapped, own_proposal, peers.first()) {
        (Phase::Bootstrapped(_), ..) => current,
        (_, Some(&Some(bootstrapped)), ..) => bootstrapped,
        _ if peers.contains(&None) => current,
        (Phase::Proposed(identity), ..) if peers.iter().all(|peer| *peer == Some(current)) => {
            Phase::Bootstrapped(identity)
        }
        (Phase::Blank, _, Some(identity), _) => Phase::Proposed(identity),
        (_, _, None, Some(&Some(lowest @ Phase::Proposed(_)))) => lowest,
        _ => current,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_cluster_forms_whatever_is_away_or_wiped_meanwhile() {
        for seed in 0..500 {
            let (mut rng, mut nodes) = (fastrand::Rng::with_seed(seed), [Phase::Blank; 3]);
            for step in 0..200 {
                let (node, faulty) = (rng.usize(..3), step < 100);
                let others = (0..3).filter(|other| *other != node);
                let peers: Vec<_> =
                    others.map(|other| (!faulty || rng.bool()).then_some(nodes[other])).collect();
                let identity = Identity { cluster_id: step, shards: 1, spreads_leaders: true };
                let proposal = (node == 0).then_some(identity);
                let after = next(nodes[node], &peers, proposal);
                if !nodes.iter().any(|phase| matches!(phase, Phase::Bootstrapped(_))) {
                    let unanimous = |identity| nodes == [Phase::Proposed(identity); 3];
                    assert!(
                        !matches!(after, Phase::Bootstrapped(identity) if !unanimous(identity))
                    );
                }
                nodes[node] = if faulty && rng.u8(..20) == 0 { Phase::Blank } else { after };
            }
            assert!(
                matches!(nodes[0], Phase::Bootstrapped(_)) && nodes == [nodes[0]; 3],
                "seed {seed}: {nodes:?}"
            );
        }
    }
}
