//! Commands: each has one `CommandSpec` in the command table and one synchronous handler.
//!
//! `pipeline` parses a client's input into batches, `dispatch` checks and runs each request, and the functions
//! in `handlers` parse their arguments, access the store and write the reply.

mod blocking;
mod client_info;
#[cfg(test)]
mod compression_tests;
mod context;
mod dispatch;
#[cfg(test)]
mod docs_generator;
mod error;
#[cfg(test)]
mod eviction_tests;
mod handlers;
pub mod instrumentation;
pub mod key_spec;
mod libraries;
pub mod parse;
mod pipeline;
mod request_keys;
mod server_state;
mod session;
pub mod spec;
pub mod suspension;
mod syntax;
pub mod table;
#[cfg(test)]
pub(crate) mod testing;
mod transaction;

pub use context::CommandContext;
#[cfg(test)]
pub(crate) use dispatch::propagation::ReplicaExecutor;
pub use dispatch::{AclMode, DispatchError, Dispatcher, Request, RequestOrigin, run_to_completion};
pub use error::{CommandError, CommandResult, RouteError, truncate_for_message};
pub use handlers::delete_matching_keys;
pub use instrumentation::stats::LATENCY_BOUNDS_NS;
pub use pipeline::{PipelineProgress, RequestPipeline};
pub use server_state::ServerState;
pub use session::ClientSession;
pub use spec::{CommandFlags, CommandSpec};
pub use suspension::CommandContinuation;

/// The Redis release that this server is compatible with. Clients use it for feature detection.
pub const REDIS_VERSION: &str = "7.4.0";
