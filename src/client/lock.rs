//! Locks a mutex of the client.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock is held across code that can panic, so a poisoned one is still sound.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
