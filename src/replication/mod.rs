//! The effect log: one ordered stream of everything that changes the data. It is independent of the cluster.
//!
//! The store collects the keys that a command changes, and the handler may describe each change as a *delta*. Before
//! the keys are unlocked, the [`EffectLog`] appends the deltas, or else the keys' new values, to the queue of each
//! [`Subscription`]. An [`EffectReplayer`] applies the stream to another store.

mod libraries;
mod log;
mod queue;
mod record;
mod replay;
#[cfg(test)]
mod tests;

pub use libraries::{decode_library_change, export_libraries};
pub use log::{EffectLog, Subscription};
pub use queue::{EffectBatch, EffectSegment, KeyFilter};
pub use record::{DatabaseKey, EffectHeader, EffectType, RecordAssembler, encode_command};
pub use replay::{EffectReplayer, ReplayExecutor};
