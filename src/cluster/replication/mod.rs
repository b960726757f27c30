//! Sends the effect log over node links: all of it to replicas, and the effects on some slots to their next owner.
//!
//! A full sync exports every key into the same stream. Messages are numbered and applied exactly once, so a stream
//! resumes on a new link by repeating its unacknowledged message.

mod receiver;
mod sender;
mod streams;

pub(super) use receiver::{IncomingStream, receive_stream};
pub(super) use sender::run_sender;
pub(super) use streams::OutgoingStream;
pub use streams::ReplicaTracker;
