//! The benchmark groups. Each module is one group that a command-line filter can select.

pub mod atomic;
pub mod codecs;
pub mod collections;
pub mod commands;
pub mod disk;
pub mod families;
pub mod full_cache;
pub mod latency;
pub mod memory;
pub mod publish;
pub mod replica;
pub mod snapshot;
pub mod store;
pub mod strings;
pub mod sweep;
