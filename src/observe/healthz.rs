//! `/healthz`, from the health that the controller last announced.

use hyper::StatusCode;
use mortarmq_shards::cluster::Health;
use serde::Serialize;

use super::page::{HttpPage, error, json};

#[derive(Serialize)]
struct HealthBody {
    state: &'static str,
    quorum_state: u8,
    leader_epoch: u64,
    leader_id: Option<u64>,
    role: &'static str,
    reason: Option<&'static str>,
    /// Whether a load balancer should send clients to this node.
    serving: bool,
}

pub fn page(health: Health, query: &[(String, String)]) -> HttpPage {
    let purpose = query.iter().find(|(name, _)| name == "for");
    let status = |passes| if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let status = match purpose.map(|(_, purpose)| purpose.as_str()) {
        None => status(health.tier.takes_writes()),
        Some("writes") => status(health.wants_producers()),
        Some("reads") => status(health.serves_reads && !health.is_stopping),
        // HAProxy's way to say: send no new clients, but leave those that are there.
        Some("clients") if health.serves() && !health.wants_clients() => StatusCode::NOT_FOUND,
        Some("clients") => status(health.wants_clients()),
        Some("live") => StatusCode::OK,
        Some(_) => {
            return error(StatusCode::BAD_REQUEST, "`for` must be clients, writes, reads or live");
        }
    };
    let body = HealthBody {
        state: health.tier.name(),
        quorum_state: health.tier.quorum_state(),
        leader_epoch: health.leader_epoch,
        leader_id: health.leader_id,
        role: health.role.name(),
        reason: health.tier.reason(),
        serving: health.wants_clients(),
    };
    json(status, &body)
}
