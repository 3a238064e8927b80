//! Passes what clients ask to the part that answers it.

use super::Controller;
use crate::messages::{AdminAnswer, AdminRequest, ToController};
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
        let catalog = self.log.catalog();
        let answer = match request {
            AdminRequest::Backup(_) if self.monitor.is_claimed() => Err(RequestError::Claimed),
            AdminRequest::Backup(request) => {
                return self.with_snapshots(|snapshots, on| snapshots.ask(connection, request, on));
            }
            AdminRequest::Localize(filter, heard) => {
                return self.with_remote_stats(|stats, here, out| {
                    stats.ask(connection, (filter, heard), here, out)
                });
            }
            AdminRequest::Directory(names) if self.monitor.is_current() => {
                Ok(AdminAnswer::Directory(self.adverts.directory(
                    names,
                    catalog,
                    self.leader_table.map(),
                )))
            }
            AdminRequest::Directory(_) => Err(RequestError::MetadataReadOnly),
            request => {
                return self.with_requests(|requests, on| requests.ask(connection, request, on));
            }
        };
        self.out.answer(connection, answer);
    }
}
