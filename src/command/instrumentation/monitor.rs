//! MONITOR: sends each command, as a line of text, to the monitoring clients.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::RwLock;

use super::{ActiveHooks, Instrumentation};
use crate::clients::{ConnectedClient, PeerAddress};
use crate::command::session::ClientSession;
use crate::command::spec::{CommandFlags, CommandSpec};
use crate::memory::KIB;
use crate::resp::{Args, ReplyWriter};

/// Arguments are escaped in chunks of this size, so that a large one needs no memory outside the budget.
const ESCAPE_CHUNK_BYTES: usize = 4 * KIB;

#[derive(Default)]
pub struct MonitorClients(RwLock<Vec<Arc<ConnectedClient>>>);

impl Instrumentation {
    pub fn set_monitor(&self, client: &Arc<ConnectedClient>, is_monitor: bool) {
        let mut monitors = self.monitors.0.write();
        monitors.retain(|monitor| monitor.id != client.id);
        monitors.extend(is_monitor.then(|| Arc::clone(client)));
        self.set_hook_active(ActiveHooks::MONITOR, !monitors.is_empty());
    }
}

/// Sends a command of `session` to all monitors, except for admin commands. Disconnects a monitor whose buffer is full.
pub(super) fn notify_monitors(session: &ClientSession, command: &CommandSpec, args: Args) {
    if command.flags.contains(CommandFlags::ADMIN) {
        return;
    }
    let source_address = match &session.client.remote_address {
        _ if session.is_in_script => "lua".into(),
        PeerAddress::Tcp(address) => address.to_string(),
        PeerAddress::Unix(path) => format!("unix:{}", path.display()),
    };
    let unix_time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let line_prefix = format!(
        "+{}.{:06} [{} {source_address}]",
        unix_time.as_secs(),
        unix_time.subsec_micros(),
        session.database
    );
    let clients = &session.server.events.clients;
    for monitor in session.server.instrumentation.monitors.0.read().iter() {
        let mut is_truncated = false;
        clients.enqueue_push(monitor, |reply| {
            reply.write_raw_bytes(line_prefix.as_bytes());
            for argument in command.redact_arguments(args) {
                write_quoted_argument(reply, argument);
            }
            reply.write_raw_bytes(b"\r\n");
            is_truncated = reply.missing_bytes() > 0;
        });
        if is_truncated {
            clients.evict_client(monitor);
        }
    }
}

fn write_quoted_argument(reply: &mut ReplyWriter, argument: &[u8]) {
    reply.write_raw_bytes(b" \"");
    let mut escaped_chunk = Vec::new();
    for chunk in argument.chunks(ESCAPE_CHUNK_BYTES) {
        escaped_chunk.clear();
        for &byte in chunk {
            match byte {
                b'\'' => escaped_chunk.push(byte),
                7 => escaped_chunk.extend(b"\\a"),
                8 => escaped_chunk.extend(b"\\b"),
                _ => escaped_chunk.extend(byte.escape_ascii()),
            }
        }
        reply.write_raw_bytes(&escaped_chunk);
    }
    reply.write_raw_bytes(b"\"");
}
