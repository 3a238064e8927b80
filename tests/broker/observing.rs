//! `/healthz`, `/metrics` and `/stats`.

use serde_json::json;

use crate::rig::{Node, message};

#[test]
fn probes_work_in_every_form_and_the_health_port_shows_nothing_else() {
    let node = Node::start(&["listen_health=127.0.0.1:0", "metrics_enabled=false"]);
    let body = "{\"state\":\"healthy\",\"quorum_state\":0,\"leader_epoch\":1,\"leader_id\":1,\"role\":\"leader\",\"reason\":null,\"serving\":true}\n";
    assert_eq!(node.http("/healthz"), (200, body.to_owned()));
    for (request, status) in [
        ("GET /healthz?for=writes HTTP/1.0", 200),
        ("HEAD /healthz?for=reads HTTP/1.1", 200),
        ("OPTIONS /healthz?for=live HTTP/1.0", 200),
        ("GET /healthz?for=fun HTTP/1.1", 400),
        ("POST /healthz HTTP/1.1", 405),
        ("GET /metrics HTTP/1.1", 404),
    ] {
        assert_eq!(node.request("health", request).0, status, "{request}");
    }
    for path in ["/metrics", "/stats?shard=all"] {
        assert!(matches!(node.http(path), (404, body) if body.contains("metrics_enabled")));
    }
}

#[test]
fn a_scrape_has_the_fifteen_families_and_merges_colliding_names() {
    let node = Node::start(&["e2e_latency_enabled=true"]);
    let mut wire = node.wire();
    for name in ["a.b", "a_b", "a\"b", "aéb"] {
        let topic = wire.declare(name, 1);
        wire.fill(topic, 2, b"v");
    }
    assert!(!node.metrics().0.keys().any(|series| series.starts_with("e2e")));
    node.ok("sub a.b --group g --count 1");
    let (_, head, text) = node.request("admin", "GET /metrics HTTP/1.1");
    assert!(head.contains("content-type: text/plain; version=0.0.4; charset=utf-8"), "{head}");
    assert_eq!((text.matches("# HELP ").count(), text.matches("# TYPE ").count()), (15, 15));
    let metrics = node.metrics();
    assert_eq!(
        (metrics.tally("a_b"), metrics.0.len()),
        ([8, 1, 0, 0, 7], text.lines().count() - 30)
    );
    let [p50, p90, p99] = ["p50", "p90", "p99"]
        .map(|name| metrics.0[&format!("e2e_latency_ms{{quantile=\"{name}\"}}")]);
    assert!(0.0 < p50 && p50 <= p90 && p90 <= p99);
}

#[test]
fn stats_need_a_filter_and_keep_the_true_names() {
    let node = Node::start(&["shards=2"]);
    let mut wire = node.wire();
    let topic = wire.declare("é", 1);
    [(0, 0), (7, 2), (7, 2), (7, 1)]
        .iter()
        .for_each(|(producer, seq)| _ = wire.publish(message(topic, *producer, *seq, b"v")));
    wire.stream("g\"", topic);
    wire.take(2);
    assert!(matches!(node.http("/stats"), (400, body) if body.contains("shard=all")));
    assert_eq!(
        node.json("/stats?topic=%C3%A9&group=none"),
        json!({"topics": [], "groups": [], "shards": [], "pinned": []})
    );
    let stats = node.json("/stats?topic=%C3%A9&shard=0");
    let (topic, group) = (&stats["topics"][0], &stats["groups"][0]);
    assert_eq!(
        json!([
            topic["name"],
            topic["non_idempotent"],
            topic["deduplicated"],
            topic["partitions"][0]["depth"]
        ]),
        json!(["é", 1, 1, 2])
    );
    assert_eq!(
        json!([group["name"], group["backlog"], group["members"][0]["credit"]["in_flight_count"]]),
        json!(["g\"", 2, 2])
    );
    assert!(group["oldest_unsettled_ms"].is_u64() && stats["pinned"][0]["group"] == "g\"");
    assert_eq!(stats["shards"][0]["refusals"], json!({"0x0010": 1}));
}
