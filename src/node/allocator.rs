//! Has the allocator give freed memory back at once, while the process is over its budget.
//!
//! It usually keeps that for a second, which is much faster. But a burst of large requests can free
//! several times the budget within a second.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use mimalloc::sys::mi_option_purge_delay;

/// It looks again before the process could be over its budget at this pace, within this range.
const GROWTH_BYTES_PER_MS: u64 = 2 << 20;
const INTERVAL_MS: (u64, u64) = (50, 500);
/// The program itself, and some freed memory.
const SLACK_BYTES: u64 = 64 << 20;
/// Memory is given back at once for so many intervals after the process was last over its budget.
const STRICT_INTERVALS: u32 = 20;

pub fn watch(budget_bytes: u64) -> io::Result<()> {
    let (status, usual_ms) =
        (File::open("/proc/self/status")?, mimalloc::option_get(mi_option_purge_delay));
    let mut strict_intervals = 0_u32;
    let work = move || {
        loop {
            let resident = resident_bytes(&status).unwrap_or(0);
            let left_bytes = budget_bytes.saturating_add(SLACK_BYTES).saturating_sub(resident);
            let is_over = left_bytes == 0;
            strict_intervals =
                if is_over { STRICT_INTERVALS } else { strict_intervals.saturating_sub(1) };
            let delay_ms = if strict_intervals > 0 { 0 } else { usual_ms };
            mimalloc::option_set(mi_option_purge_delay, delay_ms);
            if is_over {
                // Nothing that was freed earlier is given back while the delay is 0.
                mimalloc::option_set(mi_option_purge_delay, 1);
                mimalloc::collect(true);
                mimalloc::option_set(mi_option_purge_delay, 0);
            }
            let sleep_ms = (left_bytes / GROWTH_BYTES_PER_MS).clamp(INTERVAL_MS.0, INTERVAL_MS.1);
            std::thread::sleep(Duration::from_millis(sleep_ms));
        }
    };
    std::thread::Builder::new().name("allocator".to_owned()).spawn(work).map(drop)
}

fn resident_bytes(status: &File) -> Option<u64> {
    let mut buffer = [0; 4096];
    let length = status.read_at(&mut buffer, 0).ok()?;
    let (_, rest) = str::from_utf8(&buffer[..length]).ok()?.split_once("VmRSS:")?;
    Some(rest.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_the_size_of_this_process_again_and_again() {
        let status = File::open("/proc/self/status").unwrap();
        let held = std::hint::black_box(vec![1_u8; 8 << 20]);
        assert!((0..2).all(|_| resident_bytes(&status) > Some(held.len() as u64)));
    }
}
