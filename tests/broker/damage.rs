//! Files that rot, shrink and vanish.

use crate::rig::disk::{flip, write};
use crate::rig::{Cluster, Node, SINGLE, lines, run, until};

const SETTINGS: [&str; 2] = ["shards=1", "segment_max_bytes=1 MiB"];
const LOG: &str = "shard-000";

fn text() -> String {
    lines(4000, |n| format!("<{n}>{}", "x".repeat(1000)))
}

type Damage = fn(&Node);

/// Each kind of damage, and whether it costs a single node some messages.
const KINDS: [(&str, Damage, bool); 10] = [
    ("a payload", |node| node.flip_near(LOG, "<1000>", 9), true),
    ("a length", |node| flip(&node.files(LOG, ".seg")[1], 4096 + 57 + 24 + 2), true),
    ("the last record", |node| node.flip_near(LOG, "<3999>", 9), true),
    (
        "a truncated segment",
        |node| {
            std::fs::File::options()
                .write(true)
                .open(node.find(LOG, "<1000>").unwrap().0)
                .unwrap()
                .set_len(8192)
                .unwrap()
        },
        true,
    ),
    (
        "a missing segment",
        |node| std::fs::remove_file(node.find(LOG, "<1000>").unwrap().0).unwrap(),
        true,
    ),
    ("a commit's head", |node| flip(&node.files(LOG, ".seg")[1], 4096 + 5), false),
    ("an index", |node| flip(&node.files(LOG, ".idx")[0], 40), false),
    ("a checkpoint", |node| flip(&node.files(LOG, ".a")[0], 40), false),
    (
        "missing indexes",
        |node| {
            node.files(LOG, ".idx").iter().for_each(|index| std::fs::remove_file(index).unwrap())
        },
        false,
    ),
    (
        "a missing superblock",
        |node| std::fs::remove_file(node.data_dir().join("node.a")).unwrap(),
        false,
    ),
];

fn verify(node: &Node) -> crate::rig::Ran {
    run(&["inspect", "verify", node.data_dir().to_str().unwrap()], b"")
}

#[test]
fn a_single_node_rebuilds_what_it_can_and_names_the_rest() {
    for (kind, damage, loses) in KINDS {
        let mut node = Node::start(&SETTINGS);
        ["t", "other"]
            .iter()
            .for_each(|topic| _ = node.ok(&format!("topics create {topic} --partitions 1")));
        node.cli("pub t", text().as_bytes()).ok();
        node.stop();
        assert_eq!(verify(&node).ok(), "4000\t0\n");
        damage(&node);
        verify(&node).fails(1, "corrupt");
        node.restart();
        node.ok("pub other usable");
        let (mut lost, mut got) = (0, String::new());
        until(kind, || {
            got += &node.ok("sub t --group g --idle-exit 200ms");
            lost += node.ok("topics salvage t").trim().parse::<u64>().unwrap();
            node.metrics().tally("t")[4] == 0
        });
        assert_eq!((lost > 0, node.log().contains("corrupt")), (loses, loses), "{kind}");
        assert_eq!(
            (node.metrics().tally("t"), got.lines().count() as u64),
            ([4000, 4000 - lost, lost, 0, 0], 4000 - lost),
            "{kind}"
        );
        let text = text();
        let mut written = text.lines();
        assert!(got.lines().all(|line| written.any(|original| original == line)), "{kind}");
    }
}

#[test]
fn a_cluster_repairs_each_kind_before_a_consumer_meets_it() {
    for (round, (kind, damage, _)) in KINDS.into_iter().enumerate() {
        let mut cluster = Cluster::start(&[&SETTINGS[..], &[SINGLE]].concat());
        cluster.ok("topics create t --partitions 1");
        cluster.cli("pub t", text().as_bytes()).ok();
        let at = (cluster.leader() + round) % 3;
        until("it has everything", || cluster.nodes[at].metrics().tally("t")[0] == 4000);
        cluster.nodes[at].stop();
        damage(&cluster.nodes[at]);
        cluster.heal();
        if round == 0 {
            cluster.nodes[at].logs("repaired messages from a peer");
        }
        cluster.ok(&format!("leader transfer {}", at + 1));
        assert!(cluster.ok("sub t --group g --count 4000") == text(), "{kind}");
    }
}

#[test]
fn damage_after_the_checkpoint_stops_a_single_node_but_a_torn_tail_does_not() {
    let mut node = Node::start(&SETTINGS);
    node.ok("topics create t --partitions 1");
    node.stop();
    let checkpoints = node.checkpoints(LOG);
    node.restart();
    ["<first>", "<second>", "<third>"]
        .iter()
        .for_each(|value| _ = node.ok(&format!("pub t {value}")));
    node.stop();
    checkpoints.put_back();

    let (segment, last) = node.find(LOG, "<third>").unwrap();
    write(&segment, last.next_multiple_of(4096) + 4096, &[0x5A; 6000]);
    assert_eq!(verify(&node).ok(), "3\t0\n");
    node.flip_near(LOG, "<second>", -20);
    node.refuses(1, "--salvage");
    node.flags.push("--salvage");
    node.restart();
    until("the gap is given up", || node.ok("topics salvage t") == "1\n");
    assert_eq!(node.ok("sub t --group g --count 2"), "<first>\n<third>\n");
}

#[test]
fn a_failed_write_stops_the_node_and_is_never_acknowledged() {
    let mut node = Node::start(&SETTINGS);
    node.ok("topics create t --partitions 1");
    // Writes past 1.5 MiB of any file fail from now on, so a message larger than a segment does.
    node.prelude = "trap '' XFSZ; ulimit -f 3072";
    node.restart();
    node.ok("pub t kept");
    node.cli("pub t --retry-for 0s", &[b'x'; 4 << 20]).fails(3, "connection");
    assert!(node.exit_code() == 1 && node.log().contains("cannot write"), "{}", node.log());
    node.restart();
    assert_eq!(node.metrics().tally("t")[0], 1);
}
