//! Runs the manual's examples as they are written, and compares what each prints.

use std::io::Write;
use std::process::Command;

use crate::rig::{Node, binary};

/// Each command of the `console` blocks, with the lines under it.
fn steps(page: &str) -> Vec<(&str, Vec<&str>)> {
    let blocks = page.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next());
    let mut steps = Vec::new();
    for line in blocks.flat_map(str::lines) {
        match line.strip_prefix("$ ") {
            Some(command) => steps.push((command, Vec::new())),
            None => steps.last_mut().unwrap().1.push(line),
        }
    }
    steps
}

/// A time differs from run to run, and so does the width of a column.
fn words(line: &str) -> Vec<&str> {
    let is_time = |word: &str| word.ends_with('Z') && word.contains(':');
    line.split_whitespace().map(|word| if is_time(word) { "TIME" } else { word }).collect()
}

fn follow(page: &str) {
    let node = Node::start(&[]);
    let folder = binary().parent().unwrap().display().to_string();
    let steps = steps(page);
    assert!(steps.len() >= 3);
    for (command, shown) in steps {
        let command = command.replace("127.0.0.1:7190", &node.address("admin"));
        // `script` gives the command a terminal, as the reader has.
        let ran = Command::new("script")
            .args(["-qec", &command, "/dev/null"])
            .env("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap()))
            .env("MORTARMQ_SERVER", node.address("client"))
            .envs([("TERM", "dumb"), ("SHELL", "/bin/sh")])
            .output()
            .unwrap();
        let printed = String::from_utf8(ran.stdout).unwrap();
        assert!(ran.status.success(), "{command}: {printed}");
        let printed: Vec<_> = printed.lines().map(words).collect();
        assert_eq!(printed, shown.into_iter().map(words).collect::<Vec<_>>(), "{command}");
    }
}

#[test]
fn the_manual_shows_what_happens() {
    follow(include_str!("../../docs/tutorial.md"));
    follow(include_str!("../../README.md"));
    follow(include_str!("../../docs/jobs.md"));
}

#[test]
fn the_example_frame_gets_the_example_receipt() {
    let page = include_str!("../../docs/protocol.md");
    let bytes = |block: &str| -> Vec<u8> {
        let hex = block.lines().flat_map(|line| line[..line.len().min(34)].split_whitespace());
        hex.map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect()
    };
    let blocks: Vec<_> = page.split("```\n").skip(1).step_by(2).take(2).map(bytes).collect();
    let node = Node::start(&[]);
    let mut wire = node.wire();
    wire.declare("t", 1);
    wire.socket.write_all(&blocks[0]).unwrap();
    assert_eq!(wire.frame().unwrap(), blocks[1]);
}
