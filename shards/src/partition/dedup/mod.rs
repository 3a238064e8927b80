//! Recognises a message that is sent again: by a native producer's seq (`window`), by a Kafka
//! producer's sequence (`producer_states`), or by its dedup id (`ids`).

mod budget;
mod ids;
mod producer_states;
mod producers;
mod runs;
mod window;

pub use self::budget::WindowKeeper;
pub use self::ids::{DedupIds, IdReceipt};
pub use self::producer_states::ProducerState;
pub use self::producers::{Footprint, Producers};
pub use self::window::{DedupWindow, Lookup};
