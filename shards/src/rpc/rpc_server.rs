//! The far end of the links from one executor of each other node.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Context;

use mortarmq_storage::Result;

use super::send_buffer::{SendBuffer, unpack};
use crate::messages::driver::{Arrival, Driver, NEVER_MS, Outbox};
use crate::messages::internal::Envelope;
use crate::messages::remote::{Reply, RpcRequest};
use crate::messages::{Disconnect, ReplyTo};
use crate::model::{GroupName, Now};

pub struct RpcServer {
    /// The nodes that are linked, each with the groups that it has sent messages to.
    callers: BTreeMap<u64, BTreeSet<GroupName>>,
    send_buffer: SendBuffer,
}

impl RpcServer {
    /// `core` is the number that those executors have on their nodes.
    pub fn new(node_id: u64, core: u16) -> Self {
        Self { callers: BTreeMap::new(), send_buffer: SendBuffer::new(node_id, core) }
    }
}

impl Driver for RpcServer {
    type Message = (ReplyTo, Reply);

    fn handle(&mut self, (to, reply): Self::Message, _: Now) {
        if self.callers.contains_key(&to.connection.node_id) {
            self.send_buffer.pack(to.connection.node_id, to, &reply);
        }
    }

    fn arrive(&mut self, peer: u64, arrival: Arrival, _: Now) {
        match arrival {
            Arrival::Packet(packet) => {
                let Some(groups) = self.callers.get_mut(&peer) else { return };
                for (from, request) in
                    packet.blobs.iter().filter_map(|blob| unpack::<RpcRequest>(blob))
                {
                    match request {
                        Some(request) => {
                            groups.insert(request.group());
                            self.send_buffer.push(Envelope::for_leader(from, request));
                        }
                        None => self.send_buffer.pack(peer, from, &Reply::Unknown),
                    }
                }
            }
            // A new link ends the one before.
            Arrival::Linked(release) => {
                let disconnect =
                    Disconnect { node_id: peer, core: self.send_buffer.core, session: None };
                for group in self.callers.remove(&peer).unwrap_or_default() {
                    self.send_buffer.push(Envelope::for_disconnect(group, disconnect));
                }
                self.send_buffer.discard(peer);
                self.callers.extend(release.map(|_| (peer, BTreeSet::new())));
            }
            Arrival::Part | Arrival::Lost => {}
        }
    }

    fn poll(&mut self, _: &mut Context<'_>, _: Now, outbox: &mut Outbox) -> Result<()> {
        self.send_buffer.empty_into(outbox);
        Ok(())
    }

    fn due_ms(&self) -> u64 {
        NEVER_MS
    }
}
