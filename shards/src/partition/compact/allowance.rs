//! How much compaction may read in a tick: enough to keep up, and little enough to leave the disk
//! to clients.

/// What it may read in a tick even if clients write nothing.
const TICK_BYTES: usize = 4 << 20;
/// A pass is due once there is one new byte for every this many compacted bytes, which it has to
/// copy too.
pub const CLEAN_PER_DIRTY: u64 = 2;
/// A new byte is read twice, and brings on the reading of those that were compacted before.
const READS_PER_BYTE: usize = 2 + CLEAN_PER_DIRTY as usize;
/// A client's write may have to wait for one read, or for the write that follows from it.
const READ_BYTES: std::ops::RangeInclusive<usize> = 64 << 10..=256 << 10;

#[derive(Default)]
pub struct Allowance {
    /// What clients have added to the log in this tick. Compaction's own writes are taken off.
    appended_bytes: isize,
    /// This tick's allowance, and what is left of it. A large batch can make that negative.
    tick_bytes: usize,
    left_bytes: isize,
}

impl Allowance {
    /// Starts a tick. `is_urgent` means that disk space is short, which lifts the limit.
    pub fn tick(&mut self, is_urgent: bool) {
        let appended_bytes = std::mem::take(&mut self.appended_bytes).max(0) as usize;
        self.tick_bytes =
            if is_urgent { 1 << 30 } else { TICK_BYTES + READS_PER_BYTE * appended_bytes };
        self.left_bytes = self.left_bytes.min(0) + self.tick_bytes as isize;
    }

    pub fn proposed(&mut self, bytes: usize) {
        self.appended_bytes += bytes as isize;
    }

    pub fn copied(&mut self, bytes: usize) {
        self.appended_bytes -= bytes as isize;
    }

    pub fn read(&mut self, bytes: usize) {
        self.left_bytes -= bytes as isize;
    }

    /// The size of a read that may start now.
    pub fn next_read(&self) -> Option<usize> {
        (self.left_bytes > 0)
            .then(|| (self.tick_bytes / 128).clamp(*READ_BYTES.start(), *READ_BYTES.end()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spend(allowance: &mut Allowance, is_urgent: bool) -> usize {
        allowance.tick(is_urgent);
        std::iter::from_fn(|| allowance.next_read().inspect(|bytes| allowance.read(*bytes))).sum()
    }

    #[test]
    fn it_grows_with_what_clients_write_and_on_a_short_disk_but_not_with_its_own_writes() {
        let allowance = &mut Allowance::default();
        assert_eq!(spend(allowance, false), TICK_BYTES);
        allowance.copied(1 << 20);
        allowance.proposed(2 << 20);
        assert_eq!(spend(allowance, false), TICK_BYTES + (4 << 20));
        allowance.read(TICK_BYTES);
        assert_eq!(spend(allowance, false), 0);
        assert_eq!(spend(allowance, true), 1 << 30);
    }
}
