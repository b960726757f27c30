//! Writes text or JSON log lines to standard error.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr};

use tracing::Subscriber;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt, registry, reload};

use crate::config::{Config, LogFormat, LogLevel};

/// Initializes logging, and returns a function that changes the log level.
pub fn init_logging(config: &Config) -> impl Fn(LogLevel) + Send + use<> {
    let (filter, reload_handle) = reload::Layer::new(to_level_filter(config.loglevel));
    registry().with(filter).with(build_format_layer(config.log_format)).init();
    move |level| {
        reload_handle.reload(to_level_filter(level)).expect("the subscriber lives as long as the process")
    }
}

/// Logs the `error` that terminates the process, regardless of the log level.
pub fn log_fatal_error(log_format: LogFormat, error: &dyn Display) {
    match log_format {
        // If standard error is closed, only the exit status reports the failure.
        LogFormat::Text => _ = writeln!(stderr(), "larder: {error}"),
        LogFormat::Json => {
            let _subscriber_guard = registry().with(build_format_layer(log_format)).set_default();
            tracing::error!("{error}");
        }
    }
}

fn build_format_layer<S: Subscriber + for<'a> LookupSpan<'a>>(
    log_format: LogFormat,
) -> Box<dyn Layer<S> + Send + Sync> {
    // The layer would report a failed write with `eprintln!`, which panics when standard error is closed.
    let layer = fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
    match log_format {
        LogFormat::Text => layer.with_ansi(stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    }
}

fn to_level_filter(level: LogLevel) -> LevelFilter {
    match level {
        LogLevel::Debug => LevelFilter::TRACE,
        LogLevel::Verbose => LevelFilter::DEBUG,
        LogLevel::Notice => LevelFilter::INFO,
        LogLevel::Warning => LevelFilter::WARN,
        LogLevel::Nothing => LevelFilter::OFF,
    }
}
