//! Decides when a small write may use `O_DSYNC`, in place of a write and an `fdatasync`.
//!
//! That saves a wake-up, a quarter of a small commit's time. But it finishes in a kernel worker on
//! the CPU that takes the disk's interrupts, and there it waits a scheduler tick behind any busy
//! thread. So it is used only for as long as it is quick.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use glommio::io::{DmaFile, OpenOptions};

const SMALL_BYTES: usize = 64 << 10;
/// A file gets a second descriptor after this many small writes in a row, which only a log's end
/// has.
const STREAK: u32 = 8;
const SLOW: Duration = Duration::from_millis(2);
/// After two slow writes in a row, this many use a write and an `fdatasync` instead.
const REST_WRITES: u32 = 2000;

#[derive(Debug, Default)]
pub struct Shortcut {
    /// The file that had the last small write, and how many in a row.
    streak: Cell<(RawFd, u32)>,
    /// One file, opened again with `O_DSYNC`.
    reopened: RefCell<Option<(RawFd, Rc<DmaFile>)>>,
    was_slow: Cell<bool>,
    resting: Cell<u32>,
}

impl Shortcut {
    /// A handle through which this write needs no sync, if that is likely to be quicker.
    pub async fn offer(&self, file: &DmaFile, bytes: usize) -> Option<Rc<DmaFile>> {
        let descriptor = file.as_raw_fd();
        if self.resting.replace(self.resting.get().saturating_sub(1)) > 0 || bytes > SMALL_BYTES {
            return None;
        } else if let Some((_, reopened)) =
            self.reopened.borrow().as_ref().filter(|reopened| reopened.0 == descriptor)
        {
            return Some(reopened.clone());
        }
        let (last, count) = self.streak.get();
        self.streak.set((descriptor, if last == descriptor { count.saturating_add(1) } else { 1 }));
        if self.streak.get().1 != STREAK {
            return None;
        }
        // By its descriptor, since its name may stand for another file by now.
        let mut options = OpenOptions::new();
        options.write(true).custom_flags(nix::libc::O_DSYNC);
        let reopened = Rc::new(options.dma_open(format!("/proc/self/fd/{descriptor}")).await.ok()?);
        self.reopened.replace(Some((descriptor, reopened.clone())));
        Some(reopened)
    }

    pub fn took(&self, time: Duration) {
        if self.was_slow.replace(time >= SLOW) && time >= SLOW {
            self.resting.set(REST_WRITES);
        }
    }

    /// The file is being closed, and its descriptor may come to stand for another.
    pub fn forget(&self, file: &DmaFile) {
        self.reopened.borrow_mut().take_if(|(descriptor, _)| *descriptor == file.as_raw_fd());
        self.streak.update(|streak| if streak.0 == file.as_raw_fd() { (0, 0) } else { streak });
    }
}
