//! The `mortarmq` command.

fn main() {}
