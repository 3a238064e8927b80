//! The `mortarmq` command: the broker, and the tools that talk to one.

mod access;
mod admin;
mod cli;
mod config;
mod refusal;
mod render;
mod serve;
mod server;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
