//! SIGHUP: tokens, certificates and peer secrets change while a node runs.

use mortarmq::protocol::Request;

use crate::rig::{Cluster, Node, Wire, new_certificate, new_token, run, scratch, until};

#[test]
fn a_revoked_token_loses_its_connections_and_a_broken_file_changes_nothing() {
    let dir = scratch();
    let (file, path) = (dir.path().join("tokens"), format!("{}/tokens", dir.path().display()));
    let [kept, revoked] = ["kept", "gone"].map(|name| new_token(&file, &[name, "--admin", ""]));
    let node = Node::start(&[&format!("tokens_file={path}")]);
    let connect = |token: &str| Wire::connect(&node.address("client"), token.as_bytes());
    let (mut stays, mut goes) = (connect(&kept), connect(&revoked));
    let listed = node.ok(&format!("connections list --token {kept}"));
    assert!(listed.lines().count() == 3 && listed.contains("\tgone\t"), "{listed}");

    let entries = std::fs::read(&file).unwrap();
    std::fs::write(&file, "[[tokens]]\nname = ").unwrap();
    assert!(!node.reload());
    goes.all_ok([Request::Ping]);
    connect(&revoked);

    std::fs::write(&file, entries).unwrap();
    let added = new_token(&file, &["added", "--publish", "t"]);
    run(&["tokens", "revoke", "nobody", "--file", &path], b"").fails(4, "no token named");
    run(&["tokens", "revoke", "gone", "--file", &path], b"").ok();
    let listed = run(&["tokens", "list", "--file", &path], b"").ok();
    let names: Vec<_> = listed.lines().filter_map(|row| row.split('\t').next()).collect();
    assert_eq!(names, ["kept", "added"]);
    assert!(node.reload());
    assert_eq!((goes.try_answer(), goes.try_answer()), (Some(Err(0x0006)), None));
    stays.all_ok([Request::Ping]);
    connect(&added);
    node.cli(&format!("topics list --token {revoked}"), b"").fails(4, "0x0006");
}

#[test]
fn a_renewed_certificate_is_served_and_an_expired_one_is_not() {
    let dir = scratch();
    let [cert, key] = new_certificate(dir.path(), "127.0.0.1", 2098);
    let node = Node::start(&[&cert, &key]);
    let expires_at = |unix_s: &str| {
        let page = node.http("/stats?format=prometheus&shard=all").1;
        page.contains(&format!("\nmortarmq_stats_certificate_expiry_timestamp_seconds {unix_s}\n"))
    };
    new_certificate(dir.path(), "127.0.0.1", 2020);
    assert!(!node.reload() && expires_at("4039372800"));
    new_certificate(dir.path(), "127.0.0.1", 2099);
    assert!(node.reload() && expires_at("4070908800"));
    node.ok(&format!("topics list --tls-ca {}/cert.pem", dir.path().display()));
}

#[test]
fn a_peer_secret_rotates_one_node_at_a_time() {
    let mut cluster = Cluster::new(3, &[]);
    let write = |node: &Node, text| std::fs::write(node.dir.path().join("secret"), text).unwrap();
    for node in &mut cluster.nodes {
        write(node, "the-old-secret\n");
        node.settings.retain(|setting| !setting.starts_with("peer_secret="));
        node.settings.push(format!("peer_secret_file={}/secret", node.dir.path().display()));
    }
    cluster.heal();
    cluster.ok("topics create t");
    for text in ["the-new-secret\r\nthe-old-secret\r\n", "the-new-secret\n"] {
        for at in 0..3 {
            write(&cluster.nodes[at], text);
            assert!(cluster.nodes[at].reload());
            // The restart makes new links, between nodes whose files differ.
            cluster.nodes[(at + 1) % 3].stop();
            cluster.heal();
            cluster.ok("pub t v");
        }
    }
    cluster.nodes[2].stop();
    write(&cluster.nodes[2], "the-old-secret\n");
    cluster.nodes[2].launch();
    until("the old secret is refused", || {
        cluster.nodes.iter().any(|node| node.log().contains("peer_secret"))
    });
    assert_eq!(cluster.nodes[2].http("/healthz").0, 503);
}
