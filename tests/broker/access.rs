//! Tokens and TLS.

use std::time::Instant;

use mortarmq::protocol::*;

use crate::rig::{Cluster, Node, Wire, message, new_certificate, new_token, run, scratch};

#[test]
fn a_token_can_do_what_it_is_granted_and_no_more() {
    let dir = scratch();
    let [root, shop] =
        [&["root", "--admin", ""][..], &["shop", "--publish", "shop.", "--consume", "shop.in"]]
            .map(|args| new_token(&dir.path().join("tokens"), args));
    let node =
        Node::start(&[&format!("tokens_file={}/tokens", dir.path().display()), "log_level=trace"]);
    let (started, mut stranger) = (Instant::now(), Wire::open(&node.address("client")));
    assert!(
        stranger.call(Wire::hello(b"mq_guess")) == Err(0x0006)
            && started.elapsed().as_millis() >= 100
    );
    node.cli("topics list", b"").fails(4, "0x0006");

    let mut admin = Wire::connect(&node.address("client"), root.as_bytes());
    let [out, inbox, other] = ["shop.out", "shop.in", "other"].map(|name| admin.declare(name, 1));
    let mut wire = Wire::connect(&node.address("client"), shop.as_bytes());
    assert!(wire.declare("shop.out", 0) == out && wire.publish(message(out, 0, 0, b"v")).is_ok());
    wire.stream("g", inbox);
    let plain = DeclareOptions::NONE;
    let refused = [
        wire.publish(message(other, 0, 0, b"v")).err(),
        wire.try_join("g", out, (0, 0), true, Start::Earliest).err(),
        wire.declare_as("shop.new", 0, plain).err(),
        wire.declare_as("shop.out", 0, plain.delete(true)).err(),
        wire.declare_as("other", 0, plain.lookup(true)).err(),
        admin.publish(message(out, 0, 0, b"v")).err(),
    ];
    assert_eq!(refused, [Some(0x000C); 6]);
    for command in [
        "topics purge shop.in",
        "groups pause g --topic shop.in",
        "peek shop.out",
        "leader transfer",
    ] {
        node.cli(&format!("{command} --token {shop}"), b"").fails(4, "0x000C");
    }
    assert_eq!(node.ok(&format!("topics list --token {shop}")).lines().count(), 2);
    assert!(!node.log().contains("mq_"));
}

#[test]
fn a_cluster_and_its_clients_speak_tls() {
    let dir = scratch();
    let path = |name: &str| dir.path().join(name).display().to_string();
    for name in ["own", "other"] {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        std::fs::write(path(name), made.cert.pem()).unwrap();
        std::fs::write(path(&format!("{name}.key")), made.signing_key.serialize_pem()).unwrap();
    }
    let cert = format!("tls_cert_file={}", path("own"));
    Node::new(&[&cert, &format!("tls_key_file={}", path("other.key"))]).refuses(2, "matching pair");
    let cluster = Cluster::start(&[&cert, &format!("tls_key_file={}", path("own.key"))]);
    let (trusting, large) =
        (|command| format!("{command} --tls-ca {}", path("own")), "x".repeat(3 << 20) + "\n");
    cluster.ok(&trusting("topics create t"));
    cluster.cli(&trusting("pub t"), large.as_bytes()).ok();
    assert!(cluster.ok(&trusting("sub t --group g --count 1")) == large);
    cluster.cli("topics list", b"").fails(3, "TLS");
    cluster
        .cli(&format!("topics list --tls-ca {}", path("other")), b"")
        .fails(3, "trusted authority");
}

#[test]
fn serve_and_doctor_object_to_a_certificate_that_nobody_would_accept() {
    let (own_dir, other) = (scratch(), scratch());
    new_certificate(other.path(), "127.0.0.1", 2099);
    let stranger = format!("tls_ca_file={}/cert.pem", other.path().display());
    for (host, year, extra, saying) in [
        ("127.0.0.1", 2020, "log_level=info", "expired at 2020"),
        ("elsewhere.example", 2099, "log_level=info", "is not for 127.0.0.1"),
        ("127.0.0.1", 2099, &stranger, "trusted authority"),
    ] {
        let [cert, key] = new_certificate(own_dir.path(), host, year);
        let node = &mut Cluster::new(3, &[&cert, &key, extra]).nodes[0];
        node.refuses(2, saying);
        let settings = node.settings.iter().flat_map(|setting| ["--set", setting]);
        let checked = run(&["doctor"].into_iter().chain(settings).collect::<Vec<_>>(), b"");
        let said = String::from_utf8_lossy(&checked.stdout) + checked.stderr.as_str();
        assert!(checked.code != 0 && said.contains(saying), "{said}");
    }
}
