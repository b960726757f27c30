//! Builds a validated [`Config`] from flags, `LARDER_*` environment variables and a redis.conf-style file.
//!
//! `settings.rs` defines each setting once. `redis_compat.rs` lists the Redis directives that are not settings.

mod announce;
mod cluster;
mod event_classes;
mod file;
mod flags;
mod format;
mod kubernetes;
mod load;
mod memory_limit;
mod redis_compat;
mod settings;
#[cfg(test)]
mod tests;
mod types;

pub use event_classes::EventClasses;
pub use file::{read_bytes, split_lines};
pub use flags::{build_flags, normalize_arguments};
pub use load::{ConfigDirective, ConfigError, DirectiveOutcome, LoadedConfig, load_config};
pub use settings::{Config, SettingSpec};
pub use types::{ClientAuthMode, LogFormat, LogLevel, OriginUrl, TlsVersions};
