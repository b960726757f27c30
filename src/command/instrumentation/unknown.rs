//! Counts unknown commands and logs each name once, because clients often hide the error reply.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::command::session::ClientSession;
use crate::command::table;
use crate::resp::Args;

const MAX_LOGGED_NAMES: usize = 256;
const MAX_NAME_BYTES: usize = 32;

#[derive(Default)]
pub struct UnknownCommands {
    request_count: AtomicU64,
    logged_names: Mutex<BTreeSet<String>>,
}

impl UnknownCommands {
    pub fn get_request_count(&self) -> u64 {
        self.request_count.load(Relaxed)
    }

    /// Resets the count and the set of logged names.
    pub fn reset_stats(&self) {
        self.request_count.store(0, Relaxed);
        self.logged_names.lock().clear();
    }

    /// Returns how many names have been logged, or `None` if `name` must not be logged.
    fn insert_name(&self, name: &str) -> Option<usize> {
        let mut logged_names = self.logged_names.lock();
        (logged_names.len() < MAX_LOGGED_NAMES && logged_names.insert(name.into()))
            .then(|| logged_names.len())
    }

    /// Records a request that [`table::resolve_command`] rejected, and returns its escaped command name.
    #[cold]
    pub fn record_request(&self, session: &ClientSession, args: Args) -> String {
        let name = format_name(args);
        self.request_count.fetch_add(1, Relaxed);
        // Otherwise an unauthenticated client could exhaust `MAX_LOGGED_NAMES`.
        if session.is_authenticated()
            && let Some(name_count) = self.insert_name(&name)
        {
            tracing::warn!(
                address = %session.client.remote_address,
                in_script = session.is_in_script,
                "unknown command '{name}'; further calls are only counted, in total_unknown_commands"
            );
            if name_count == MAX_LOGGED_NAMES {
                tracing::warn!("logged {name_count} unknown command names; no more until CONFIG RESETSTAT");
            }
        }
        name
    }
}

/// Returns the command name in lower case, truncated and escaped. An unknown subcommand is formatted like `client|nope`.
fn format_name(args: Args) -> String {
    let escape_name = |name: &[u8]| {
        let ellipsis = if name.len() > MAX_NAME_BYTES { "..." } else { "" };
        format!("{}{ellipsis}", name[..name.len().min(MAX_NAME_BYTES)].to_ascii_lowercase().escape_ascii())
    };
    match (table::find_command(args.get_argument(0)).filter(|parent| parent.has_subcommands), args.get(1)) {
        (Some(parent), Some(subcommand)) => format!("{}|{}", parent.name, escape_name(subcommand)),
        _ => escape_name(args.get_argument(0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::testing::TestClient;

    fn get_logged_names(client: &TestClient) -> Vec<String> {
        client.server.stats.unknown_commands.logged_names.lock().iter().cloned().collect()
    }

    #[test]
    fn unknown_commands_are_counted_and_each_name_is_logged_once() {
        let mut client = TestClient::with_settings(&[("requirepass", "s3cret")]);
        client.assert_transcript(
            r#"
            ANONYMOUS                           -> ERR unknown command...
            AUTH s3cret                         -> OK
            VADD key secret                     -> ERR unknown command...
            vadd key secret                     -> ERR unknown command...
            CLIENT Nope                         -> ERR unknown subcommand...
            "a\r\n\x1b'\xff"                    -> ERR unknown command...
            EVAL "return redis.pcall('VDIM')" 0 -> ERR Unknown Redis command called from script: 'vdim'
        "#,
        );
        client.run_command(&["z".repeat(1000)]);
        let truncated_name = format!("{}...", "z".repeat(MAX_NAME_BYTES));
        assert_eq!(
            get_logged_names(&client),
            [r"a\r\n\x1b\'\xff", "client|nope", "vadd", "vdim", &truncated_name]
        );
        assert_eq!(client.server.stats.unknown_commands.insert_name("vadd"), None);
        assert!(client.run_command(&["INFO", "stats"]).contains("total_unknown_commands:7\\r"));
        client.assert_transcript("CONFIG RESETSTAT -> OK");
        assert!(client.run_command(&["INFO", "stats"]).contains("total_unknown_commands:0\\r"));
    }

    #[test]
    fn the_number_of_logged_names_is_bounded() {
        let mut client = TestClient::new();
        for index in 0..2 * MAX_LOGGED_NAMES {
            client.run_command(&[format!("unknown{index}")]);
        }
        assert_eq!(get_logged_names(&client).len(), MAX_LOGGED_NAMES);
        assert_eq!(client.server.stats.unknown_commands.get_request_count(), 2 * MAX_LOGGED_NAMES as u64);
    }
}
