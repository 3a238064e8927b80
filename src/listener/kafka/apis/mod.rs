//! The handlers of the requests that run alone. Each reads all of its request before it acts, and
//! reads and writes the fields in the order of Kafka's schemas.

mod cluster;
mod commits;
mod configs;
mod coordinator;
mod fetch;
mod group_admin;
mod hidden_topics;
mod members;
mod offsets;
mod settings;
#[cfg(test)]
mod tests;
mod topics;

use std::hash::BuildHasher;

pub use self::settings::message_max_bytes;
use super::codec::{Parsed, Reader, Writer};
use super::request::Api;
use crate::listener::session::Port;

/// Hashes a client id. The hash ties a client's commits to its fetches, which use other connections
/// and other nodes.
fn client(client_id: &str) -> u64 {
    fnv::FnvBuildHasher::default().hash_one(client_id)
}

pub async fn serve(
    api: Api,
    client_id: &str,
    port: &Port,
    r: &mut Reader<'_>,
    w: &mut Writer,
) -> Parsed {
    match api {
        Api::Metadata => cluster::metadata(port, r, w).await,
        Api::DescribeCluster => cluster::describe(port, r, w).await,
        Api::FindCoordinator => cluster::find_coordinator(port, r, w).await,
        Api::InitProducerId => cluster::init_producer_id(port, r, w),
        Api::Fetch => fetch::fetch(port, client(client_id), r, w).await,
        Api::ListOffsets => offsets::list(port, r, w).await,
        Api::OffsetForLeaderEpoch => offsets::for_leader_epoch(port, r, w).await,
        Api::DeleteRecords => offsets::delete_records(port, r, w).await,
        Api::JoinGroup => members::join(port, client_id, r, w).await,
        Api::SyncGroup => members::sync(port, r, w).await,
        Api::Heartbeat => members::heartbeat(port, r, w).await,
        Api::LeaveGroup => members::leave(port, r, w).await,
        Api::OffsetCommit => commits::commit(port, client(client_id), r, w).await,
        Api::OffsetFetch => commits::fetch(port, r, w).await,
        Api::OffsetDelete => commits::delete(port, r, w).await,
        Api::DescribeGroups => group_admin::describe(port, r, w).await,
        Api::ListGroups => group_admin::list(port, r, w).await,
        Api::DeleteGroups => group_admin::delete(port, r, w).await,
        Api::CreateTopics => topics::create(port, r, w).await,
        Api::DeleteTopics => topics::delete(port, r, w).await,
        Api::CreatePartitions => topics::create_partitions(r, w),
        Api::DescribeConfigs => configs::describe(port, r, w).await,
        Api::AlterConfigs => configs::alter(port, false, r, w).await,
        Api::IncrementalAlterConfigs => configs::alter(port, true, r, w).await,
        Api::Produce | Api::Versions | Api::SaslHandshake | Api::SaslAuthenticate => {
            unreachable!("the session answers these")
        }
    }
}
