//! Commands and set-ups that are valid, but seldom what a person meant.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::{Cluster, Node, binary, lines, until, until_some};

fn spawn(node: &Node, command: &str) -> Child {
    Command::new(binary())
        .args(command.split(' '))
        .args(["--server", &node.address("client")])
        .env("TZ", "JST-9")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// The exit code and the standard error.
fn ending(mut child: Child) -> (Option<i32>, String) {
    let (status, mut said) = (until_some("it exits", || child.try_wait().unwrap()), String::new());
    child.stderr.take().unwrap().read_to_string(&mut said).unwrap();
    (status.code(), said)
}

fn with_messages(count: usize) -> Node {
    let node = Node::start(&[]);
    node.ok("topics create t --partitions 1");
    node.cli("pub t", lines(count, |number| number.to_string()).as_bytes()).ok();
    node
}

#[test]
fn a_seek_that_would_skip_by_mistake_is_refused_and_a_partial_replay_says_so() {
    let node = with_messages(3);
    node.ok("groups create g --topic t");
    let (code, said) = ending(spawn(&node, "groups seek g --topic t --to 2026-01-31T09:00"));
    assert!(code == Some(2) && said.contains("JST"), "{said}");
    node.cli("groups seek g --topic t --to 2999-01-01T00:00Z", b"").fails(4, "future");
    node.cli("groups configure g --topic t --lease 10M", b"").fails(2, "month");
    assert!(node.ok("groups configure g --topic t --lease 30S").starts_with("30000\t"));
    assert_eq!(node.metrics().tally("t"), [3, 0, 0, 0, 3]);

    node.ok("topics purge t");
    node.ok("pub t late");
    node.cli("groups seek g --topic t --to 1h", b"").warns("start at sequence 4");
}

#[test]
fn pub_keeps_empty_lines_with_a_warning_unless_it_is_told_otherwise() {
    let node = with_messages(0);
    assert_eq!(node.cli("pub t", b"a\r\n\r\n").warns("--skip-empty"), "2\n");
    let told = node.cli("pub t --crlf --skip-empty", b"\xEF\xBB\xBFb\r\n\r\n\nc\r\n");
    assert_eq!(told.stderr, "");
    assert_eq!(node.ok("sub t --group g --count 4"), "a\n\nb\nc\n");
}

#[test]
fn a_new_or_unknown_group_is_pointed_out() {
    let node = with_messages(7);
    let sub = |flags| node.cli(&format!("sub t --idle-exit 10ms {flags}"), b"");
    sub("--group billing --from latest").warns("7 unread messages go on waiting");
    sub("--group biling").warns("new group biling beside billing");
    assert_eq!(sub("--group billing").stderr, "");
    node.cli("dlq list t --group nosuch", b"").warns("has no group nosuch");
}

#[test]
fn sub_ends_with_its_pipe_and_an_interrupted_pub_counts_its_lines() {
    let node = with_messages(1);
    let mut sub = spawn(&node, "sub t --group g");
    BufReader::new(sub.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert_eq!(ending(sub).0, Some(0));

    node.ok("groups create jobs --topic t");
    let mut worker = spawn(&node, "sub t --group jobs --exec yes");
    BufReader::new(worker.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert_eq!(ending(worker), (Some(0), String::new()));
    assert!(node.ok("sub t --group jobs --count 1 --json").contains(r#""attempt":1"#));

    let mut publisher = spawn(&node, "pub t");
    publisher.stdin.as_mut().unwrap().write_all(b"a\nb\nhalf a li").unwrap();
    until("the lines are stored", || node.metrics().tally("t")[0] == 3);
    kill(Pid::from_raw(publisher.id() as i32), Signal::SIGINT).unwrap();
    let (code, said) = ending(publisher);
    assert!(code == Some(130) && said.contains("the first 2 lines are stored\n"), "{said}");
}

#[test]
fn a_second_process_with_a_running_nodes_id_gets_one_warning_and_harms_nothing() {
    let cluster = Cluster::start(&["shards=2"]);
    for at in 0..3 {
        let per_node = ["data_dir=", "listen_client="];
        let shared = cluster.nodes[at].settings.iter().map(String::as_str);
        let shared = shared.filter(|setting| !per_node.iter().any(|key| setting.starts_with(key)));
        let settings: Vec<_> = shared.chain(["listen_peer=127.0.0.1:0"]).collect();
        Node::new(&settings).refuses(2, "duplicate node_id");
    }
    for node in &cluster.nodes {
        assert!(node.log().matches("duplicate node_id").count() <= 2, "{}", node.log());
        assert_eq!(node.json("/healthz")["state"], "healthy");
    }
}

#[test]
fn a_peer_that_is_down_is_named_once() {
    let mut cluster = Cluster::new(3, &["shards=2"]);
    cluster.nodes[0].launch();
    cluster.nodes[0].logs(&format!("cannot reach node 3 at {}", cluster.peers[2]));
    cluster.heal();
    assert_eq!(cluster.nodes[0].log().matches("cannot reach node 3").count(), 1);
}
