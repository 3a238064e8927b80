//! Load generator for MortarMQ.

fn main() {}
