//! The `mortarmq` command: the broker, and the tools that talk to one.
//!
//! The modules are listed from the bottom up. Each imports only those before it, and the library's
//! `protocol` and `client`.

mod config;

mod auth;

mod observe;

mod commands;

mod listener;

mod node;

mod cli;

#[cfg(test)]
mod sim;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
