//! Decides when messages go, finds those that are damaged, and gives them up in a salvage.

mod ages;
pub(crate) mod default_limits;
pub(crate) mod retention;
pub(crate) mod salvage;
mod scrub;

pub(crate) use self::ages::Age;
pub use self::ages::{AGE_IS_DEFAULT, DEFAULT_AGE_MS, DefaultAge};
pub(crate) use self::default_limits::report_all;
pub(crate) use self::retention::before;
pub(crate) use self::scrub::{Scrub, ScrubStep};
