//! The members of native groups that an executor's connections hold, as their router has seen them
//! join, leave and get partitions. The catalog's leader keeps them only in memory, so the router
//! reports them to each new one.

use std::collections::BTreeMap;

use super::send_buffer::SendBuffer;
use crate::catalog::{AdminAnswer, AdminRequest, Joined, Registration};
use crate::messages::{ToConnection, ToController};
use crate::model::{ConnectionId, MemberId};
use crate::partition::deliver::{Notice, NoticeKind};

/// The connections that have asked to join a group.
#[derive(Default)]
pub struct Subscribers(BTreeMap<ConnectionId, ConnectionMembers>);

#[derive(Default)]
struct ConnectionMembers {
    members: BTreeMap<MemberId, Registration>,
    /// A join that is not answered yet, with the notices that have overtaken the answer.
    joining: Option<(Registration, Vec<Notice>)>,
}

impl Subscribers {
    /// Takes note of what a connection sends to the catalog's leader.
    pub fn sent(&mut self, from: ConnectionId, message: &ToController) {
        let known = self.0.get_mut(&from).map(|known| &mut known.members);
        match (message, known) {
            (ToController::Ask(_, request), _) => {
                if let Some(registration) = registration(request) {
                    self.0.entry(from).or_default().joining = Some((registration, Vec::new()));
                }
            }
            (ToController::Resized(member, window), Some(members)) => {
                members.entry(*member).and_modify(|known| known.window = *window);
            }
            (ToController::Leave(member), Some(members)) => _ = members.remove(member),
            (ToController::Closed(_), _) => _ = self.0.remove(&from),
            _ => {}
        }
    }

    /// Takes note of what a connection is told.
    pub fn told(&mut self, to: ConnectionId, message: &ToConnection) {
        match message {
            ToConnection::Notice(notice) if let Some(known) = self.0.get_mut(&to) => {
                match (known.members.get_mut(&notice.member), &mut known.joining) {
                    (Some(registration), _) => follow(registration, notice),
                    (None, Some((_, early))) => early.push(*notice),
                    (None, None) => {}
                }
            }
            ToConnection::Answer(answer) if let Some(known) = self.0.get_mut(&to) => {
                if let Some((mut registration, early)) = known.joining.take()
                    && let Ok(AdminAnswer::Joined(joined)) = answer
                {
                    registration.joined = joined.clone();
                    for notice in early.iter().filter(|notice| notice.member == joined.member) {
                        follow(&mut registration, notice);
                    }
                    known.members.insert(joined.member, registration);
                }
            }
            _ => {}
        }
    }

    pub fn contains(&self, connection: ConnectionId) -> bool {
        self.0.contains_key(&connection)
    }

    pub fn tell_all(&self, out: &mut SendBuffer, news: impl Fn() -> ToConnection) {
        self.0.keys().for_each(|connection| out.deliver(*connection, news()));
    }

    /// Each connection that has members, with those.
    pub fn registrations(&self) -> impl Iterator<Item = (ConnectionId, Vec<Registration>)> {
        let all = self.0.iter().filter(|(_, known)| !known.members.is_empty());
        all.map(|(connection, known)| (*connection, known.members.values().cloned().collect()))
    }
}

/// What a request says of its member, if it is a join.
fn registration(request: &AdminRequest) -> Option<Registration> {
    let AdminRequest::Join { group, address, window, .. } = request.bare() else { return None };
    Some(Registration {
        joined: Joined::default(),
        group_name: group.clone(),
        address: address.clone(),
        window: *window,
        principal: if let AdminRequest::By(principal, _) = request {
            Some(principal.clone())
        } else {
            None
        },
        owned: BTreeMap::new(),
    })
}

fn follow(Registration { joined, owned, .. }: &mut Registration, notice: &Notice) {
    joined.membership_epoch = joined.membership_epoch.max(notice.membership_epoch);
    joined.assignment_epoch = joined.assignment_epoch.max(notice.assignment_epoch);
    match notice.kind {
        NoticeKind::Assign => owned.insert(notice.partition.number(), notice.ownership_epoch),
        NoticeKind::Revoke => owned.remove(&notice.partition.number()),
    };
}
