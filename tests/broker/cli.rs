//! The command line, and what `serve` says of a host that it cannot use.

use std::io::Read;
use std::process::{Command, Stdio};

use crate::rig::{Node, binary, lines, run, scratch};

#[test]
fn commands_print_their_columns_and_exit_codes() {
    let node = Node::start(&[]);
    assert_eq!(
        [node.ok("topics create t --partitions 2"), node.ok("topics create t")],
        ["created\t1\n", "existed\t1\n"]
    );
    assert_eq!([node.ok("topics list"), node.ok("leader get")], ["t\t2\tactive\t1\n", "1\t1\t0\n"]);
    assert!(node.ok("broker status").ends_with(&format!("\t{}\n", env!("CARGO_PKG_VERSION"))));
    node.ok("pub t hello --key k --header a=b=c");
    let got: serde_json::Value =
        serde_json::from_str(&node.ok("sub t --group g --count 1 --json")).unwrap();
    assert_eq!(
        serde_json::json!([got["key"], got["value"], got["headers"][0]["value"], got["attempt"]])
            .to_string(),
        r#"["k","hello","b=c",1]"#
    );
    assert_eq!(node.ok("sub t --group late --from latest --idle-exit 50ms"), "");
    assert_eq!(node.ok("groups describe g --topic t").lines().count(), 2);
    assert!(node.ok("top --count 1 --interval 50ms").contains("healthy"));

    node.cli("pub missing v", b"").fails(4, "0x0008");
    node.cli("topics create a.*", b"").fails(4, "0x000B");
    node.cli("sub t", b"").fails(2, "--group");
    node.cli("pub t --key-separator :", format!("a:b\n{}:c\n", "k".repeat(256)).as_bytes())
        .fails(4, "message 2: the key is over 255");
    let missing = node.cli("topics delete missing", b"");
    assert_eq!((missing.code, &missing.stdout[..]), (4, &b"not_found\n"[..]));
    run(&["leader", "get", "--server", &node.address("admin")], b"").fails(3, "client port");
    let server = node.address("client");
    drop(node);
    run(&["leader", "get", "--server", &server], b"").fails(3, "cannot reach");
}

#[test]
fn a_closed_pipe_ends_sub_quietly_and_loses_nothing_unwritten() {
    let node = Node::start(&[]);
    node.ok("topics create t --partitions 1");
    node.cli("pub t", lines(20_000, |n| format!("{n:099}")).as_bytes()).ok();
    node.ok("groups create g --topic t");
    let args = ["sub", "t", "--group", "g", "--server", &node.address("client")];
    let mut child = Command::new(binary())
        .args(args)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(node.metrics().tally("t")[1] < 2000);
}

#[test]
fn a_relative_data_dir_works() {
    let mut node = Node::new(&["data_dir=./not/yet"]);
    node.prelude = format!("cd '{}'", node.dir.path().display()).leak();
    node.restart();
    node.ok("topics create t");
    node.stop();
    assert!(node.dir.path().join("not/yet/node.a").exists());
}

#[test]
fn a_bad_host_gets_one_clear_message() {
    let running = Node::start(&[]);
    Node::new(&[&format!("listen_client={}", running.address("client"))])
        .refuses(1, "choose another");
    Node::new(&[&format!("data_dir={}", running.data_dir().display())])
        .refuses(1, "locked by another process");
    Node::new(&["retension_ms=1"]).refuses(2, "nearest valid key is retention_ms");
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    Node::new(&[&format!("data_dir={}", memory.path().display())]).refuses(1, "O_DIRECT");
    let mut tight = Node::new(&[]);
    tight.prelude = "ulimit -l 64";
    tight.refuses(1, "ulimit -l");
}

#[test]
fn the_doctor_names_each_check_and_fails_on_a_bad_one() {
    let dir = scratch();
    let doctor = |settings: &[&str]| {
        let all = ["listen_client=127.0.0.1:0", "listen_admin=127.0.0.1:0"].iter().chain(settings);
        let flags = all.flat_map(|setting| ["--set", setting]);
        run(&["doctor"].into_iter().chain(flags).collect::<Vec<_>>(), b"")
    };
    let report = doctor(&[&format!("data_dir={}/not/yet", dir.path().display())]).ok();
    let checks: Vec<_> = report.lines().map(|line| line.split('\t').next().unwrap()).collect();
    assert_eq!(
        checks.join(" "),
        "config data_dir ports kernel io_uring memlock descriptors o_direct cores sync_latency level certificate file_system join grants memory"
    );
    assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 0);
    doctor(&["cores=[]"]).fails(1, "1 of the checks failed");

    let node = Node::start(&["shards=1"]);
    let data_dir = format!("data_dir={}", node.data_dir().display());
    for other in ["shards=2", "node_id=2"] {
        doctor(&[&data_dir, other]).fails(1, "1 of the checks failed");
    }
    let taken = format!("listen_client={}", node.address("client"));
    assert!(doctor(&[&data_dir, &taken]).ok().contains("ports\twarn"));
    assert!(
        run(&["man"], b"").ok().contains(".SS mortarmq dlq redrive")
            && run(&["completions", "bash"], b"").ok().contains("--idle-exit")
    );
}
