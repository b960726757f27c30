//! Formats the connection description of CLIENT LIST, CLIENT INFO and ACL LOG.

use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;

use super::session::ClientSession;
use super::table;
use crate::clients::{ClientFlags, ConnectedClient, PeerAddress};

const TYPICAL_LINE_BYTES: usize = 320;

pub fn format_session_info(session: &ClientSession) -> String {
    session.publish_status();
    let mut line = String::new();
    append_client_info(&mut line, &session.client, session.server.store.clock.get_time_ms());
    line
}

/// Appends the CLIENT LIST line of `client` to `text`. Parsers require all Redis fields, so unused ones are constant.
pub fn append_client_info(text: &mut String, client: &ConnectedClient, now_ms: u64) {
    let status = *client.status.lock();
    let library_info = client.library_info.lock().clone().unwrap_or_default();
    let name = client.name.lock().clone().unwrap_or_default();
    let user = client.get_user();
    let flag_letters = status.flags.to_flag_letters()
        + if matches!(client.remote_address, PeerAddress::Unix(_)) { "U" } else { "" };
    let get_if_flagged = |flag, number: u64| if status.flags.contains(flag) { number as i64 } else { -1 };
    let buffers = client.buffer_usage.get_state();
    let output_bytes = buffers.output_bytes + client.get_push_queue_bytes();
    text.reserve(TYPICAL_LINE_BYTES);
    let result = write!(
        text,
        "id={id} addr={addr} laddr={laddr} fd=-1 name={name} age={age} idle={idle} flags={flag_letters} db={db} \
         sub={sub} psub={psub} ssub={ssub} multi={multi} watch={watch} qbuf={qbuf} qbuf-free=0 argv-mem=0 \
         multi-mem={multi_mem} rbs=0 rbp=0 obl=0 oll=0 omem={output_bytes} tot-mem={total} events={events} cmd={cmd} \
         user={user} redir={redir} resp={resp} lib-name={lib_name} lib-ver={lib_ver}",
        id = client.id,
        addr = client.remote_address,
        laddr = client.local_address,
        age = compute_elapsed_seconds(client.connected_at_ms, now_ms),
        idle = compute_elapsed_seconds(client.last_active_at_ms.load(Relaxed), now_ms),
        flag_letters = if flag_letters.is_empty() { "N" } else { &flag_letters },
        db = status.database,
        sub = status.channel_count,
        psub = status.pattern_count,
        ssub = status.shard_channel_count,
        multi = get_if_flagged(ClientFlags::IN_TRANSACTION, status.queued_command_count.into()),
        watch = status.watched_key_count,
        qbuf = buffers.input_bytes,
        multi_mem = client.buffer_usage.transaction_bytes.load(Relaxed),
        total =
            size_of::<ConnectedClient>() + size_of::<ClientSession>() + buffers.input_bytes + output_bytes,
        events = if output_bytes > 0 { "rw" } else { "r" },
        cmd = status.last_command_id.map_or("NULL", |id| table::get_all_commands()[usize::from(id)].name),
        user = String::from_utf8_lossy(user.as_ref().map_or(b"default", |user| user.name())),
        redir = get_if_flagged(ClientFlags::TRACKING, status.redirect_client_id),
        resp = client.get_protocol() as u8,
        lib_name = library_info.name,
        lib_ver = library_info.version,
    );
    result.expect("writing to a String cannot fail");
}

pub fn compute_elapsed_seconds(since_ms: u64, now_ms: u64) -> u64 {
    now_ms.saturating_sub(since_ms) / 1000
}
