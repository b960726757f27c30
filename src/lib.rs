//! Larder, a cache server that speaks the Redis protocol.
//!
//! Each module imports only from the layers below it, which `docs/architecture.md` lists.
//!
//! # Embedding the server
//!
//! This program serves a free loopback port, sends one request and stops the server:
//!
//! ```
//! use std::net::TcpListener;
//! use std::sync::Arc;
//!
//! use larder::{Config, MemoryBudget, MonotonicClock, ServerState, SocketListener, run_server};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//! use tokio::net::TcpStream;
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let config = Config::with_settings(&[("maxmemory", "64mb"), ("threads", "1")])?;
//!     // This budget limits only the cache's allocations, not the host program's resident size.
//!     let budget = MemoryBudget::new(config.maxmemory);
//!     let server = ServerState::new(config, budget, MonotonicClock::from_system_time())?;
//!
//!     let listener = TcpListener::bind("127.0.0.1:0")?;
//!     let address = listener.local_addr()?;
//!     let task = tokio::spawn(run_server(Arc::clone(&server), vec![SocketListener::Tcp(listener)]));
//!
//!     let mut client = TcpStream::connect(address).await?;
//!     client.write_all(b"SET greeting hello\r\n").await?;
//!     let mut reply = [0; 5];
//!     client.read_exact(&mut reply).await?;
//!     assert_eq!(&reply, b"+OK\r\n");
//!
//!     server.request_shutdown();
//!     Ok(task.await??)
//! }
//! ```

// Test builds also see the development dependencies, which the library does not use.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod acl;
mod cli;
mod clients;
mod cluster;
mod codec;
mod command;
mod config;
mod memory;
mod notify;
mod persistence;
mod protocol;
mod replication;
mod resp;
mod script;
mod server;
mod store;
mod sys;
mod tls;
mod util;

pub use cli::run_cli;
pub use command::ServerState;
pub use config::Config;
pub use memory::MemoryBudget;
pub use server::{SocketListener, run_server};
pub use store::MonotonicClock;
pub use sys::allocator::Allocator;

/// Items for this package's integration tests, benchmarks and fuzz targets. They may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::clients::PeerAddress;
    pub use crate::codec::{CodecContext, CompressionMode, SharedCodecState};
    pub use crate::command::table::get_all_commands;
    pub use crate::command::{ClientSession, RequestPipeline};
    pub use crate::config::{ConfigDirective, LoadedConfig, SettingSpec};
    pub use crate::memory::{MIB, MemoryCategory};
    pub use crate::persistence::{read_snapshot, write_snapshot};
    pub use crate::protocol::http::HttpState;
    pub use crate::resp::{ParseOutcome, RequestBatch, RequestLimits, RequestParser};
    pub use crate::script::ScriptDigest;
    pub use crate::store::serialization::KeyImporter;
    pub use crate::store::serialization::chunk::{HEADER_BYTES, encode_chunk, parse_length};
    pub use crate::store::{
        DATABASE_COUNT, ExpiryUpdate, HashedKey, MaintenanceThreads, MemoryPurpose, StoreError, StoreGuard,
        reserve_for_command,
    };
    pub use crate::tls::{build_client_config, create_crypto_provider};
    pub use crate::util::glob::{matches_pattern, matches_pattern_ignore_case};
}
