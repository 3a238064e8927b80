//! Moves a node's wall clock.

use super::{Node, disk};

pub const DAY_S: i64 = 86_400;

/// Lets [`set_clock`] move a node's wall clock, from its next start on.
pub fn with_clock(node: &mut Node) {
    let (library, file) = (node.dir.path().join("clock.so"), node.dir.path().join("clock"));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/broker/rig/clock.c");
    let mut compile = std::process::Command::new("cc");
    assert!(
        compile.args(["-shared", "-fPIC", source, "-o"]).arg(&library).status().unwrap().success()
    );
    std::fs::write(&file, [0; 8]).unwrap();
    let prelude =
        format!("export LD_PRELOAD='{}' CLOCK_FILE='{}'", library.display(), file.display());
    node.prelude = prelude.leak();
}

/// A running node sees this as a step, which ages no message.
pub fn set_clock(node: &Node, ahead_s: i64) {
    disk::write(&node.dir.path().join("clock"), 0, &ahead_s.to_ne_bytes());
}

/// Lets time pass for a node that has [`with_clock`]: stops it, and starts it so much later.
pub fn pass_time(node: &mut Node, seconds: i64) {
    if node.is_running() {
        node.stop();
    }
    let ahead = std::fs::read(node.dir.path().join("clock")).unwrap();
    set_clock(node, i64::from_ne_bytes(ahead.try_into().unwrap()) + seconds);
    node.restart();
}
