//! The `mortarmq` command.

mod admin;

fn main() {}
