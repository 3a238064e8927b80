//! Standard output as a pipe: how much its reader has left in it, and whether that has ended.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use tokio::io::Interest;
use tokio::net::unix::pipe;

/// A reader that keeps up empties the pipe within this time, which is less than a sleep takes.
const SPIN: Duration = Duration::from_micros(50);
const PAUSE_MAX: Duration = Duration::from_millis(20);

pub fn is_pipe() -> bool {
    fstat(io::stdout()).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
}

/// Only for a pipe. It still answers once the reader has ended.
pub fn unread_bytes() -> io::Result<u64> {
    Ok(rustix::io::ioctl_fionread(io::stdout())?)
}

/// How long to pause before the next look at a pipe, since no event says that it has been read.
pub fn pause_after(waited: Duration) -> Duration {
    if waited < SPIN { Duration::ZERO } else { (waited / 8).min(PAUSE_MAX) }
}

/// Waits until nothing is left in a pipe. False if its reader ends first.
pub async fn drained() -> bool {
    let started = Instant::now();
    loop {
        // In this order, or the reader's last read could go unseen.
        let is_reader_gone = is_reader_gone();
        if !is_pipe() || matches!(unread_bytes(), Ok(0)) {
            return true;
        } else if is_reader_gone {
            return false;
        }
        tokio::time::sleep(pause_after(started.elapsed())).await;
    }
}

pub fn is_reader_gone() -> bool {
    let output = io::stdout();
    poll(&mut [PollFd::new(output.as_fd(), PollFlags::empty())], 0u8) == Ok(1)
}

/// Returns once standard output is a pipe that nobody reads any more. Otherwise only the next
/// message would show that.
pub async fn reader_gone() {
    // A file cannot be watched, and has no reader to lose.
    let output = io::stdout().as_fd().try_clone_to_owned();
    match output.and_then(pipe::Sender::from_owned_fd_unchecked) {
        Ok(output) if output.ready(Interest::ERROR).await.is_ok() => {}
        _ => std::future::pending().await,
    }
}
