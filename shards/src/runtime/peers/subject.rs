//! What a link is for.

use std::fmt;

use crate::cluster::Members;
use crate::model::GroupName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkKind {
    Group(GroupName),
    /// The RPC messages of the caller's executor with this number.
    Message(u16),
}

impl LinkKind {
    /// Whether two nodes need such a link.
    pub(super) fn links(self, members: &Members, nodes: [u64; 2]) -> bool {
        match self {
            // The catalog's links are how a node hears that it has been removed.
            Self::Group(GroupName::Catalog) | Self::Message(_) => true,
            Self::Group(group) => nodes.iter().all(|id| members.hosts(group, *id)),
        }
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(group) => group.fmt(f),
            Self::Message(core) => write!(f, "rpc-{core}"),
        }
    }
}
