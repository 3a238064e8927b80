//! Ways to damage a node's files.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::Node;

pub const BLOCK: u64 = 4096;

pub fn write(path: &Path, offset: u64, bytes: &[u8]) {
    std::fs::File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

pub fn flip(path: &Path, offset: u64) {
    let mut byte = [0];
    std::fs::File::open(path).unwrap().read_exact_at(&mut byte, offset).unwrap();
    write(path, offset, &[byte[0] ^ 1]);
}

/// A node's checkpoints at some moment. Putting them back makes all that came later a part of the
/// log that has to be replayed, however long a test took over it.
pub struct Checkpoints(Vec<(PathBuf, Vec<u8>)>);

impl Checkpoints {
    pub fn put_back(&self) {
        self.0.iter().for_each(|(path, bytes)| std::fs::write(path, bytes).unwrap());
    }
}

impl Node {
    /// Where some text first lies in the segments of a log.
    pub fn find(&self, log: &str, text: &str) -> Option<(PathBuf, u64)> {
        self.files(log, ".seg").into_iter().find_map(|path| {
            let bytes = std::fs::read(&path).ok()?;
            Some((path, bytes.windows(text.len()).position(|at| at == text.as_bytes())? as u64))
        })
    }

    pub fn flip_near(&self, log: &str, text: &str, shift: i64) {
        let (path, offset) = self.find(log, text).unwrap();
        flip(&path, offset.strict_add_signed(shift));
    }

    /// Zeroes the block in which some text lies.
    pub fn zero_block(&self, log: &str, text: &str) {
        let (path, offset) = self.find(log, text).unwrap();
        write(&path, offset / BLOCK * BLOCK, &[0; BLOCK as usize]);
    }

    /// Makes the short commit in which some text lies the last, as if the node had died right then.
    pub fn end_log_at(&self, log: &str, text: &str) {
        let (path, offset) = self.find(log, text).unwrap();
        write(&path, (offset + 1).next_multiple_of(BLOCK), &[0; 32 * BLOCK as usize]);
    }

    /// It must be stopped.
    pub fn checkpoints(&self, log: &str) -> Checkpoints {
        let paths =
            ["checkpoint.a", "checkpoint.b"].map(|name| self.data_dir().join(log).join(name));
        Checkpoints(paths.map(|path| (path.clone(), std::fs::read(path).unwrap())).into())
    }
}
