//! Notices that standard output is a pipe whose reader has ended.

use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, poll};
use tokio::io::Interest;
use tokio::net::unix::pipe;

pub fn is_reader_gone() -> bool {
    let output = std::io::stdout();
    poll(&mut [PollFd::new(output.as_fd(), PollFlags::empty())], 0u8) == Ok(1)
}

/// Returns once standard output is a pipe that nobody reads any more. Otherwise only the next
/// message would show that.
pub async fn reader_gone() {
    // A file cannot be watched, and has no reader to lose.
    let output = std::io::stdout().as_fd().try_clone_to_owned();
    match output.and_then(pipe::Sender::from_owned_fd_unchecked) {
        Ok(output) if output.ready(Interest::ERROR).await.is_ok() => {}
        _ => std::future::pending().await,
    }
}
