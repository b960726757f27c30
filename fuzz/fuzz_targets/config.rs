//! Any configuration file is either loaded or rejected, without a panic.
#![no_main]

use std::sync::LazyLock;

use larder::Config;
use larder::internal::{ConfigDirective, LoadedConfig};
use tempfile::TempDir;

static EMPTY_DIRECTORY: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

libfuzzer_sys::fuzz_target!(init: std::env::set_current_dir(&*EMPTY_DIRECTORY).unwrap(), |text: &str| {
    // A directive can name a file to read. Without a slash, it can only name one in the empty directory.
    if text.contains('/') || text.to_lowercase().contains("x2f") {
        return;
    }
    let result = ConfigDirective::parse_lines(text, "fuzz")
        .and_then(|directives| LoadedConfig::from_directives(&directives));
    if let Ok(loaded) = result {
        for name in Config::iter_setting_names() {
            assert!(loaded.config.format_setting(name).is_some());
        }
    }
});
