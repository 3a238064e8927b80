//! The `mortarmq` command: the broker, and the tools that talk to one.
//!
//! The modules are listed from the bottom up. Each imports only those before it, and the library's
//! `protocol` and `client`.

mod config;

#[expect(clippy::disallowed_methods, reason = "it checks the dates of certificates")]
mod auth;

#[expect(clippy::disallowed_types, reason = "it serves sockets")]
mod observe;

mod commands;

mod listener;

#[expect(clippy::disallowed_types, reason = "it runs the process")]
mod node;

#[expect(clippy::disallowed_methods, clippy::disallowed_types, reason = "it is not simulated")]
mod cli;

#[cfg(test)]
mod sim;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
