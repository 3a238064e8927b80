//! What `pub` makes of its input, and what `sub` acknowledges of its output.

use std::io::Read;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::{Node, binary, lines, until};

fn with_backlog(count: usize) -> Node {
    let node = Node::start(&[]);
    node.ok("topics create t --partitions 1");
    node.cli("pub t", lines(count, |number| number.to_string()).as_bytes()).ok();
    node
}

/// Starts `sub` in a shell, with `rest` after it.
fn sub(node: &Node, group: &str, rest: &str) -> Child {
    let mut shell = Command::new("bash");
    shell.args(["-o", "pipefail", "-c", &format!("exec \"$0\" sub t --group {group} {rest}")]);
    shell.arg(binary()).env("MORTARMQ_SERVER", node.address("client"));
    shell
        .current_dir(node.dir.path())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

#[track_caller]
fn printed(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The number of the next message for a group, which must be on its first attempt.
#[track_caller]
fn next(node: &Node, group: &str) -> usize {
    let message = node.ok(&format!("sub t --group {group} --count 1 --idle-exit 5s --json"));
    let message: serde_json::Value = serde_json::from_str(&message).unwrap();
    assert_eq!(message["attempt"], 1);
    message["value"].as_str().unwrap().parse().unwrap()
}

#[test]
fn sub_acknowledges_only_what_its_reader_takes() {
    let node = with_backlog(6000);
    for (group, rest, taken) in [
        ("one", "| head -1", 1),
        ("some", "| head -300", 300),
        ("counted", "--count 50 | head -2", 2),
        ("json", "--json | head -3", 3),
        ("none", "| sleep 0.3", 0),
        ("part", "--count 1 --json | read -r -n 3", 0),
        ("bytewise", "| for _ in $(seq 3000); do read -r line; echo $line; done", 3000),
        ("jobs", "--exec 'cat; echo' | { head -1; sleep 0.3; }", 1),
    ] {
        assert_eq!(printed(sub(&node, group, rest)).lines().count(), taken, "{rest}");
        assert_eq!(next(&node, group), taken, "{rest}");
    }
    printed(sub(&node, "many", "| head -5000"));
    assert!((5000..=5050).contains(&next(&node, "many")));
}

#[test]
fn a_message_that_waits_in_a_pipe_keeps_its_lease_and_outlives_a_signal() {
    let node = with_backlog(3);
    node.ok("groups create g --topic t");
    node.ok("groups configure g --topic t --lease 1s --max-attempts 1");
    assert_eq!(printed(sub(&node, "g", "--count 1 | { sleep 2; cat; }")), "0\n");

    let mut child = sub(&node, "g", "");
    child.stdout.as_mut().unwrap().read_exact(&mut [0; 2]).unwrap();
    until("the line that was read is acknowledged", || node.metrics().tally("t")[1] == 2);
    kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!(next(&node, "g"), 2);
}

#[test]
fn a_file_or_a_terminal_has_taken_what_was_written_to_it() {
    let node = with_backlog(3000);
    printed(sub(&node, "file", "--count 2500 >out"));
    let written = std::fs::read_to_string(node.dir.path().join("out")).unwrap();
    assert_eq!((written, next(&node, "file")), (lines(2500, |number| number.to_string()), 2500));

    assert_eq!(sub(&node, "full", ">/dev/full 2>&-").wait().unwrap().code(), Some(1));
    assert_eq!(next(&node, "full"), 0);

    // `script` gives its command a terminal.
    let command = format!("'{}' sub t --group terminal --count 3 2>&-", binary().display());
    let mut script = Command::new("script");
    script.args(["-qec", &command, "/dev/null"]).env("MORTARMQ_SERVER", node.address("client"));
    assert_eq!(script.output().unwrap().stdout, b"0\r\n1\r\n2\r\n");
    assert_eq!(next(&node, "terminal"), 3);
}

/// What is stored of this input, with a `|` after each message.
fn stored(node: &Node, flags: &str, input: &[u8]) -> Vec<u8> {
    node.cli(format!("pub t {flags}").trim_end(), input).ok();
    let mut sub = sub(node, "g", "--idle-exit 200ms --exec 'cat; printf \"|\"'");
    let mut values = Vec::new();
    sub.stdout.take().unwrap().read_to_end(&mut values).unwrap();
    assert!(sub.wait().unwrap().success());
    values
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn pub_reads_the_same_lines_however_the_text_was_saved() {
    let node = with_backlog(0);
    // In UTF-16, one of the bytes of 上 is an LF.
    for input in [
        "é\n上 🙂\n".into(),
        "é\r\n上 🙂".into(),
        "\u{feff}é\r\n上 🙂\r\n".into(),
        "\u{feff}é\r\n\u{feff}上 🙂\r\n".into(),
        "é\r上 🙂\r".into(),
        utf16("\u{feff}é\r\n上 🙂\r\n", u16::to_le_bytes),
        utf16("\u{feff}é\n上 🙂", u16::to_be_bytes),
    ] {
        assert_eq!(stored(&node, "", &input), "é|上 🙂|".as_bytes(), "{input:?}");
    }
    assert_eq!(stored(&node, "", b"a\rb\r\n"), b"a\rb|");
    let odd = b"\xEF\xBB\xBFa\r\n\xFF\0\n\r";
    assert_eq!(stored(&node, "--raw --skip-empty", odd), b"\xEF\xBB\xBFa\r|\xFF\0|\r|");

    // Some reads end inside a character.
    let long = lines(3000, |number| format!("{number}{}", "🙂".repeat(40)));
    node.cli("pub t", &utf16(&format!("\u{feff}{long}"), u16::to_le_bytes)).ok();
    assert_eq!(node.ok("sub t --group g --count 3000"), long);
}

#[test]
fn pub_stops_at_the_first_line_that_is_not_text() {
    let node = with_backlog(0);
    let latin = node.cli("pub t", b"good\ncaf\xE9\nlater\n");
    assert!(latin.stderr.contains("the first 1 lines are stored"), "{}", latin.stderr);
    latin.fails(4, "line 2 is not text");
    node.cli("pub t", &utf16("no mark\n", u16::to_le_bytes)).fails(4, "--raw");
    node.cli("pub t", b"cut \xE4\xB8").fails(4, "line 1 is not text");
    assert_eq!(stored(&node, "", b""), b"good|");
}
