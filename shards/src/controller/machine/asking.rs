//! Passes what clients ask to the part that answers it.

use super::Controller;
use crate::controller::coordinator::Turn;
use crate::controller::owners::Owners;
use crate::messages::{AdminAnswer, AdminRequest, GroupAnswer, ToController};
use crate::model::{ConnectionId, RequestError};

impl Controller {
    pub(super) fn on_client(&mut self, message: ToController) {
        self.follow_leadership();
        match message {
            ToController::Ask(connection, request) => self.ask(connection, request),
            ToController::Resized(member, window) => self.memberships.set_window(member, window),
            ToController::Leave(member) => self.memberships.leave(member, &mut self.out),
            ToController::Closed(connection) => {
                self.requests.close(|asker| asker == connection);
                self.memberships.close(connection, &mut self.out);
            }
            ToController::Disconnected(disconnect) => {
                self.requests.close(|asker| disconnect.covers(asker));
                let ended: Vec<_> = self
                    .memberships
                    .connections()
                    .filter(|connection| disconnect.covers(*connection))
                    .collect();
                ended
                    .into_iter()
                    .for_each(|connection| self.memberships.close(connection, &mut self.out));
            }
        }
    }

    pub(super) fn ask(&mut self, connection: ConnectionId, request: AdminRequest) {
        let (catalog, now_ms) = (self.log.catalog(), self.now.ms());
        let term = self.log.replica().leading().filter(|_| self.monitor.can_commit());
        let answer = match (request, term) {
            (AdminRequest::By(principal, bare), _)
                if matches!(*bare, AdminRequest::Coordinator(_) | AdminRequest::Commit(..)) =>
            {
                let owners = Owners { catalog, coordinator: &self.coordinator };
                match term.map(|_| owners.check_request(&principal, &bare)) {
                    None => Err(RequestError::MetadataReadOnly),
                    Some(Err(error)) => Err(error),
                    Some(Ok(())) if owners.claimed_by(&bare).is_none() => {
                        return self.ask(connection, *bare);
                    }
                    Some(Ok(())) => {
                        let claim = AdminRequest::By(principal, bare);
                        return self
                            .with_requests(|requests, on| requests.ask(connection, claim, on));
                    }
                }
            }
            (AdminRequest::Backup(_), _) if self.monitor.is_claimed() => Err(RequestError::Claimed),
            (AdminRequest::Backup(request), _) => {
                return self.with_snapshots(|snapshots, on| snapshots.ask(connection, request, on));
            }
            (AdminRequest::Localize(filter, heard), _) => {
                return self.with_remote_stats(|stats, here, out| {
                    stats.ask(connection, (filter, heard), here, out)
                });
            }
            (AdminRequest::Directory(names), _) if self.monitor.is_current() => {
                Ok(AdminAnswer::Directory(self.adverts.directory(
                    names,
                    catalog,
                    self.leader_table.map(),
                )))
            }
            (AdminRequest::Coordinator(request), Some(term)) => {
                let turn = &mut Turn { now_ms, out: &mut self.out };
                return self.coordinator.ask((connection, request), (catalog, term), turn);
            }
            (AdminRequest::Directory(_), _)
            | (AdminRequest::Coordinator(_) | AdminRequest::Commit(..), None) => {
                Err(RequestError::MetadataReadOnly)
            }
            // Deleting offsets needs no membership.
            (AdminRequest::Commit(claim, offsets), _)
                if offsets.iter().any(|(_, committed_offset)| committed_offset.is_some())
                    && let Err(error) = self.coordinator.admit_commit(&claim, now_ms) =>
            {
                Ok(AdminAnswer::Coordinator(GroupAnswer::Failed(error)))
            }
            (request, _) => {
                if let AdminRequest::Commit(claim, offsets) = &request {
                    let commits =
                        offsets.iter().filter(|(_, committed_offset)| committed_offset.is_some());
                    self.coordinator.used(&claim.group, commits.map(|(id, _)| id.topic()), catalog);
                }
                return self.with_requests(|requests, on| requests.ask(connection, request, on));
            }
        };
        self.out.answer(connection, answer);
    }
}
