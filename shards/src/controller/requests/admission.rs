//! Whether a request can be served now, has to wait, or is refused, given the state of the node.

use super::plan::{Plan, Then};
use crate::model::RequestError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The state of the cluster.
    Status,
    /// To read the catalog.
    Read,
    /// To change the catalog.
    Edit,
    /// To change the members.
    Order,
}

impl Need {
    pub fn of(plan: &Plan) -> Self {
        match plan.then {
            Then::ClusterStatus => Self::Status,
            Then::Order(..) | Then::Configure(_) => Self::Order,
            _ if plan.edits.is_empty() => Self::Read,
            _ => Self::Edit,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum NodeState {
    Leading {
        /// The catalog and the shards are known to agree.
        reconciled: bool,
        /// No edit is under way.
        takes_edits: bool,
        /// A Raft group is changing its configuration.
        reconfiguring: bool,
    },
    /// It has no majority, and serves what it knows to be committed.
    StandingIn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Serve,
    Wait,
    Refuse(RequestError),
}

pub fn admit(need: Need, node: NodeState, has_started: bool) -> Admission {
    use NodeState::{Leading, StandingIn};
    match (need, node) {
        (_, Leading { reconciled: false, .. })
        | (Need::Order, Leading { reconfiguring: true, .. })
        | (Need::Edit | Need::Order, Leading { takes_edits: false, .. }) => Admission::Wait,
        (_, Leading { .. }) | (Need::Status, StandingIn) => Admission::Serve,
        (Need::Read, StandingIn) if has_started => Admission::Serve,
        (_, StandingIn) => Admission::Refuse(RequestError::MetadataReadOnly),
    }
}

#[cfg(test)]
mod tests {
    use Admission::{Refuse, Serve, Wait};
    use NodeState::{Leading, StandingIn};

    use super::*;

    #[test]
    fn each_request_goes_as_far_as_the_node_can_confirm_for() {
        let leading =
            |reconciled, takes_edits| Leading { reconciled, takes_edits, reconfiguring: false };
        let frozen = RequestError::MetadataReadOnly;
        for (need, node, started, expected) in [
            (Need::Edit, leading(true, true), true, Serve),
            (Need::Edit, leading(true, false), true, Wait),
            (Need::Read, leading(true, false), true, Serve),
            (Need::Read, leading(false, true), true, Wait),
            (Need::Status, StandingIn, false, Serve),
            (Need::Read, StandingIn, true, Serve),
            (Need::Read, StandingIn, false, Refuse(frozen)),
            (Need::Edit, StandingIn, true, Refuse(frozen)),
        ] {
            assert_eq!(admit(need, node, started), expected, "{need:?} on {node:?}");
        }
    }
}
