//! The clients that run ADMIN commands. Each function goes on until its connection is lost, or its
//! work is done.

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::sim::workload::{GROUPS, PARTITIONS, TOPIC};
use mortarmq_shards::sim::{Backup, Recruitment, SHARDS, peer_address};
use serde_json::{Value, json};

use super::cluster::{Cluster, next_step};
use super::native::NativeClient;
use super::socket::Lost;

/// A command about one of the groups, with more fields.
fn on_group(command: &str, group: usize, mut fields: Value) -> Value {
    (fields["command"], fields["topic"], fields["group"]) =
        (command.into(), TOPIC.into(), GROUPS[group].into());
    fields
}

/// Sets the groups up, and then pauses, seeks, redrives and moves the leader.
pub async fn meddle(cluster: &Cluster) -> Result<(), Lost> {
    let (mut client, _) = NativeClient::open(cluster, "operator", TOPIC).await?;
    if !cluster.world().oracle.is_set_up {
        let patient = |ordered| json!({ "max_attempts": u16::MAX, "ordered": ordered });
        for (group, rules) in [patient(false), patient(true), json!({})].into_iter().enumerate() {
            client.admin(on_group("groups create", group, json!({}))).await??;
            client.admin(on_group("groups configure", group, rules)).await??;
        }
        cluster.world().oracle.is_set_up = true;
    }
    while cluster.pause(15).await {
        let answer = match client.admin(meddling(cluster)).await? {
            Err(ErrorCode::UNKNOWN_TOPIC) => return Err(Lost),
            answer => answer.unwrap_or_default(),
        };
        if answer["redriven"].as_u64() > Some(0) {
            cluster.count("redriven");
        }
        let topics = answer["topics"].as_array().into_iter().flatten();
        for topic in topics.filter(|topic| topic["state"] == "active") {
            let [produced, ends @ ..] = ["produced", "delivered", "dropped", "dlq", "depth"]
                .map(|field| topic[field].as_u64().unwrap());
            assert_eq!(produced, ends.iter().sum::<u64>(), "{topic}");
            cluster.count("figures added up");
        }
    }
    client.admin(on_group("groups resume", 2, json!({}))).await??;
    Ok(())
}

fn meddling(cluster: &Cluster) -> Value {
    let (partition, sequence) = (cluster.draw(..u64::from(PARTITIONS)), cluster.draw(..60));
    let (often, seldom) = (!cluster.one_in(4), cluster.one_in(3));
    match cluster.draw(..11) {
        0 => on_group(if seldom { "groups pause" } else { "groups resume" }, 2, json!({})),
        1 => on_group("groups configure", 2, json!({ "ordered": cluster.one_in(2) })),
        2 => on_group(
            "groups seek",
            2,
            json!({ "to": { "sequence": sequence }, "partition": partition }),
        ),
        3 | 4 => json!({
            "command": "dlq redrive", "topic": TOPIC, "partition": partition,
            "sequences": Vec::from_iter(1..sequence),
        }),
        5 => json!({
            "command": "peek", "topic": TOPIC, "partition": partition,
            "from": { "sequence": sequence }, "limit": 3,
        }),
        6 => json!({
            "command": "explain message", "topic": TOPIC, "partition": partition,
            "sequence": sequence,
        }),
        7 if cluster.one_in(2) => json!({ "command": "leader transfer" }),
        8 => on_group("groups configure", cluster.draw(..3) as usize, json!({ "shared": often })),
        _ => json!({ "command": "top" }),
    }
}

/// Gives up the messages that no node has intact. After the storm it also resumes the meddled group
/// again and again, since a pause whose connection was lost can still take effect.
pub async fn attend(cluster: &Cluster) -> Result<(), Lost> {
    let (mut client, _) = NativeClient::open(cluster, "operator", TOPIC).await?;
    loop {
        let hopeless = cluster.world().hopeless.pop_first();
        if let Some(topic) = hopeless {
            let salvage = json!({ "command": "topics salvage", "topic": topic });
            if client.admin(salvage).await?.is_ok_and(|answer| answer["given_up"] != 0) {
                cluster.count("messages given up");
            }
        } else if !cluster.is_stormy() && cluster.one_in(15) {
            client.admin(on_group("groups resume", 2, json!({}))).await??;
        }
        next_step().await;
    }
}

pub fn add_node(node_id: u64, zone: Option<&str>) -> Value {
    json!({
        "command": "cluster add", "node_id": node_id, "zone": zone,
        "peer": peer_address(node_id), "client": format!("node-{node_id}:7000"),
    })
}

/// Adds, removes and replaces nodes.
pub async fn recruit(cluster: &Cluster) -> Result<(), Lost> {
    let mut client = NativeClient::connect(cluster, "operator").await?;
    while cluster.pause(25).await {
        let recruitment = cluster.world().next_recruitment();
        let command = match recruitment {
            Some(Recruitment::Add(id)) => {
                add_node(id, cluster.choose(&[None, Some("a"), Some("b")]))
            }
            Some(Recruitment::Remove(id)) => json!({ "command": "cluster remove", "node_id": id }),
            None => continue,
        };
        if client.admin(command).await?.is_ok() {
            cluster.count("order taken");
        }
    }
    Ok(())
}

/// Spreads the cluster, gathers it again, and changes its replicas and shards.
pub async fn arrange(cluster: &Cluster, has_spread: &mut bool) -> Result<(), Lost> {
    let mut client = NativeClient::connect(cluster, "operator").await?;
    while cluster.pause(if *has_spread { 150 } else { 3 }).await {
        let mut change = match cluster.draw(..5) {
            _ if !*has_spread => json!({ "leaders": "spread", "replicas": 3 }),
            0 => json!({ "replicas": cluster.choose(&["3", "3", "5", "all"]) }),
            1 => json!({ "leaders": cluster.choose(&["single", "spread"]), "replicas": "all" }),
            2 => {
                json!({ "move_rate": cluster.one_in(2).then(|| cluster.draw(100_000..1_000_000)) })
            }
            _ => json!({ "shards": u64::from(SHARDS) + cluster.draw(1..4) }),
        };
        change["command"] = "cluster configure".into();
        *has_spread |= client.admin(change).await?.is_ok();
    }
    Ok(())
}

/// Takes backups amid the faults, restores each, and checks what the new node holds.
pub async fn back_up(cluster: &Cluster) -> Result<(), Lost> {
    let mut client = NativeClient::connect(cluster, "operator").await?;
    while cluster.pause(60).await {
        let before = cluster.world().oracle.promises();
        let cut = client.admin(json!({ "command": "backup begin" })).await??["cut"].take();
        let image = json!({ "command": "backup image", "cut": cut, "from": 0 });
        let mut backup = Backup::new(before, &client.admin_bytes(image).await??);
        while let Some(shard) = backup.stateless() {
            let state =
                json!({ "command": "backup state", "cut": cut, "shard": shard.0, "from": 0 });
            backup.add_state(client.admin_bytes(state).await??.into());
        }
        while let Some((shard, range)) = backup.wanted() {
            let read = json!({
                "command": "backup read", "cut": cut, "shard": shard.0, "bytes": 1 << 20,
                "ranges": [[range.stream.0, range.first, range.last]],
            });
            backup.add(client.admin_bytes(read).await??.into());
        }
        backup.restore(&mut cluster.world());
        client.admin(json!({ "command": "backup end", "cut": cut })).await??;
    }
    Ok(())
}
