//! The readers of segments, indexes and checkpoints take any bytes, and recovery takes any edits to
//! a real log without giving back a message that was not written.

#![no_main]

use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use mortarmq_storage::disk::SimDisk;
use mortarmq_storage::record::{BatchHeader, PayloadWriter, StreamId};
use mortarmq_storage::{Entry, HardState, Log, OnDamage, Options};

const OPTIONS: Options = Options {
    segment_bytes: 16 << 10,
    salt: 1,
    on_damage: OnDamage::Skip,
    open_files: 8,
    read_only: false,
};

fn finish<T>(work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    let polls =
        std::iter::repeat_with(|| work.as_mut().poll(&mut Context::from_waker(Waker::noop())));
    polls
        .filter_map(|poll| if let Poll::Ready(done) = poll { Some(done) } else { None })
        .next()
        .unwrap()
}

fn written() -> SimDisk {
    let disk = SimDisk::new(1);
    disk.set_faults(|faults| faults.max_polls = 0);
    let (log, _) = finish(Log::open(Rc::new(disk.clone()), OPTIONS)).unwrap();
    for index in 1..=7 {
        let (mut payload, stream) = (PayloadWriter::default(), StreamId(1));
        payload.batch(BatchHeader { stream, first: index, count: 1, appended_us: 0 }, |out| {
            out.push(index as u8)
        });
        log.append(vec![Entry { index, term: 1, payload: payload.finish() }], HardState::default());
        while log.poll_durable(&mut Context::from_waker(Waker::noop())).unwrap() == 0 {}
        log.apply(index);
        if index == 4 {
            finish(log.checkpoint(Default::default())).unwrap();
        }
    }
    disk
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    mortarmq_storage::parse_untrusted(input);
    let disk = written();
    let names = disk.names();
    for &[file, block, offset, byte] in input.as_chunks().0.iter().take(8) {
        disk.tamper(&names[usize::from(file) % names.len()], |bytes| {
            let at = usize::from(block % 4) * 4096 + usize::from(offset);
            match bytes.get_mut(at) {
                Some(_) if block > 250 => bytes.truncate(at),
                Some(old) => *old = byte,
                None => {}
            }
        });
    }
    let Ok((log, recovered)) = finish(Log::open(Rc::new(disk), OPTIONS)) else { return };
    log.apply(recovered.entries.last().map_or(0, |entry| entry.index));
    for batch in (1..=7).flat_map(|from| finish(log.read(StreamId(1), from, 1))).flatten() {
        assert_eq!(batch.body(), [batch.header.first as u8]);
    }
});
