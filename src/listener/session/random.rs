//! An executor's random numbers. They all follow from one seed, so that a simulation can replay.

use std::cell::{Cell, RefCell};

use sha2::{Digest, Sha256};

pub struct Random {
    seed: [u8; 32],
    secrets: Cell<u64>,
    cheap: RefCell<fastrand::Rng>,
}

impl Random {
    /// Secrets are only as hard to guess as the seed.
    pub fn new(seed: [u8; 32]) -> Self {
        let cheap = u64::from_le_bytes(Sha256::digest(seed).as_chunks().0[0]);
        Self { seed, secrets: Cell::new(0), cheap: fastrand::Rng::with_seed(cheap).into() }
    }

    /// Bytes that no other draw gives away.
    pub fn secret(&self) -> [u8; 32] {
        self.secrets.update(|count| count + 1);
        Sha256::new()
            .chain_update(self.seed)
            .chain_update(self.secrets.get().to_le_bytes())
            .finalize()
            .into()
    }

    /// A generator for what need not be secret.
    pub fn cheap(&self) -> fastrand::Rng {
        self.cheap.borrow_mut().fork()
    }
}
