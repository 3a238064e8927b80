//! Grows a cluster without faults, and counts what it costs while it is idle.

use mortarmq_shards::sim::workload::TOPIC;
use mortarmq_shards::sim::{EventCounts, World};
use serde_json::json;

use super::cluster::Cluster;
use super::native::NativeClient;
use super::operator::add_node;
use super::socket::reconnecting;

/// The cluster has three replicas of each shard, and one topic.
pub fn census(nodes: u64, shards: u16) -> EventCounts {
    let cluster = &Cluster::calm(3);
    cluster.run(reconnecting(async || {
        loop {
            cluster.until(World::is_active).await;
            let members = cluster.world().members();
            let id = members.nodes.len() as u64 + 1;
            let command = match () {
                () if members.scale.replicas.is_none() => {
                    json!({ "command": "cluster configure", "replicas": 3, "leaders": "spread" })
                }
                () if id <= nodes => add_node(id, Some(&format!("zone-{}", id % 4))),
                () if members.scale.shards < shards => {
                    json!({ "command": "cluster configure", "shards": shards })
                }
                () => return Ok(()),
            };
            NativeClient::open(cluster, "operator", TOPIC).await?.0.admin(command).await??;
        }
    }));
    cluster.run(cluster.until(|world| world.ms.is_multiple_of(1000) && world.is_healthy()));
    cluster.world().idle_costs()
}
