//! Stream commands. This module has their table and the helpers that they share.

mod add;
mod arguments;
mod claim;
mod delete;
mod delivery;
mod group;
mod group_read;
mod idempotency;
mod info;
mod pending;
mod range;
mod read;
#[cfg(test)]
mod tests;

use super::prelude::*;
use crate::command::spec::define_container;
use crate::resp::ReplyWriter;
use crate::store::KeyChange;
use crate::store::types::SequenceEnd::{Back, Front};
use crate::store::types::stream::{ConsumerGroup, EntrySelection, Stream, StreamEntry, StreamId};

const READ_KEYS: &[KeySpec] =
    &[KeyUsage::Read.with_range_finder(read::find_key_indexes).with_keyword("STREAMS", 1)];
const GROUP_READ_KEYS: &[KeySpec] =
    &[KeyUsage::Read.with_range_finder(read::find_key_indexes).with_keyword("STREAMS", 4)];
const CLAIM_KEY: &[KeySpec] = &[KeyUsage::Write.with_index(1).with_dynamic_usage(claim::get_key_usage)];
const AUTOCLAIM_KEY: &[KeySpec] = &[KeyUsage::Delete.with_index(1).with_dynamic_usage(claim::get_key_usage)];
const READ_SECOND_ARGUMENT: &[KeySpec] = &[KeyUsage::Read.with_index(2)];
const INSERT_SECOND_ARGUMENT: &[KeySpec] = &[KeyUsage::Insert.with_index(2)];
const WRITE_SECOND_ARGUMENT: &[KeySpec] = &[KeyUsage::Write.with_index(2)];
const DELETE_SECOND_ARGUMENT: &[KeySpec] = &[KeyUsage::Delete.with_index(2)];

/// A change that adds or removes entries.
const ENTRIES_CHANGED: KeyChange = KeyChange::Updated;
/// Any other change, which cannot unblock a reader.
const STATE_CHANGED: KeyChange = KeyChange::StreamStateUpdated { wakes_readers: false };
/// A change to a group that can unblock its readers.
const GROUP_READY: KeyChange = KeyChange::StreamStateUpdated { wakes_readers: true };

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("xadd key [NOMKSTREAM] [KEEPREF | DELREF | ACKED] [IDMPAUTO producer | IDMP producer idempotent-id] [<MAXLEN | MINID> [= | ~] threshold [LIMIT count]] <* | id> <field value>...", -5, DENY_OOM | FAST, WRITE_KEY, add::handle_xadd, "Appends an entry to a stream, and optionally trims it.").with_tips(&[NONDETERMINISTIC]),
        define_command("xtrim key <MAXLEN | MINID> [= | ~] threshold [LIMIT count] [KEEPREF | DELREF | ACKED]", -4, WRITE, DELETE_KEY, add::handle_xtrim, "Removes a stream's oldest entries.").with_tips(&[NONDETERMINISTIC]),
        define_command("xsetid key last-id [ENTRIESADDED entries-added:integer] [MAXDELETEDID max-deleted-id]", -3, DENY_OOM | FAST | VERBATIM, WRITE_KEY, add::handle_xsetid, "Sets a stream's last ID and counters."),
        define_command("xcfgset key [IDMP-DURATION seconds] [IDMP-MAXSIZE count]", -2, WRITE | FAST | VERBATIM, WRITE_KEY, idempotency::handle_xcfgset, "Sets how long and how many idempotent IDs a stream keeps."),
        define_command("xidmprecord key producer idempotent-id id", 5, DENY_OOM | FAST | VERBATIM, WRITE_KEY, idempotency::handle_xidmprecord, "Records the idempotent ID of an existing entry."),
        define_command("xdel key id...", -3, WRITE | FAST | VERBATIM, DELETE_KEY, delete::handle_xdel, "Deletes entries from a stream."),
        define_command("xdelex key [KEEPREF | DELREF | ACKED] IDS numids:integer id...", -5, WRITE | FAST | VERBATIM, DELETE_KEY, delete::handle_xdelex, "Deletes entries, with a choice of what happens to those that groups refer to."),
        define_command("xackdel key group [KEEPREF | DELREF | ACKED] IDS numids:integer id...", -6, WRITE | FAST | VERBATIM, DELETE_KEY, delete::handle_xackdel, "Acknowledges pending entries and deletes them."),
        define_command("xlen key", 2, READ | FAST, INSPECT_KEY, range::handle_xlen, "Returns the number of entries in a stream."),
        define_command("xrange key start end [COUNT count]", -4, READ, READ_KEY, |context| range::handle_xrange(context, Front), "Returns the entries in a range of IDs."),
        define_command("xrevrange key end start [COUNT count]", -4, READ, READ_KEY, |context| range::handle_xrange(context, Back), "Returns the entries in a range of IDs, newest first."),
        define_command("xread [COUNT count] [BLOCK milliseconds] STREAMS key... id...", -4, READ | BLOCKING, READ_KEYS, read::handle_xread, "Returns the entries after an ID in each stream, and can block until one exists."),
        define_command("xreadgroup GROUP group consumer [COUNT count] [BLOCK milliseconds] [CLAIM min-idle-time:integer] [NOACK] STREAMS key... id...", -7, WRITE_AFTER_REPLY | BLOCKING, GROUP_READ_KEYS, group_read::handle_xreadgroup, "Delivers new or pending entries to a consumer, and can block until one exists."),
        define_command("xack key group id...", -4, WRITE | FAST | VERBATIM, WRITE_KEY, pending::handle_xack, "Acknowledges pending entries."),
        define_command("xnack key group <SILENT | FAIL | FATAL> IDS numids:integer id... [RETRYCOUNT count] [FORCE]", -7, WRITE | FAST | VERBATIM, WRITE_KEY, pending::handle_xnack, "Releases pending entries, so that any consumer can claim them at once."),
        define_command("xpending key group [[IDLE min-idle-time:integer] start end count [consumer]]", -3, READ, READ_KEY, pending::handle_xpending, "Summarizes or lists a group's pending entries.").with_tips(&[NONDETERMINISTIC]),
        define_command("xclaim key group consumer min-idle-time id... [IDLE milliseconds] [TIME unix-time-milliseconds] [RETRYCOUNT count] [FORCE] [JUSTID] [LASTID last-id]", -6, WRITE_AFTER_REPLY | FAST, CLAIM_KEY, claim::handle_xclaim, "Transfers idle pending entries to a consumer.").with_tips(&[NONDETERMINISTIC]),
        define_command("xautoclaim key group consumer min-idle-time start [COUNT count] [JUSTID]", -6, WRITE_AFTER_REPLY | FAST, AUTOCLAIM_KEY, claim::handle_xautoclaim, "Scans for idle pending entries and transfers them to a consumer.").with_tips(&[NONDETERMINISTIC]),
        define_container("xgroup", "Manages a stream's consumer groups."),
        define_command("xgroup|create key group <id | $> [MKSTREAM] [ENTRIESREAD entries-read:integer]", -5, DENY_OOM, INSERT_SECOND_ARGUMENT, group::handle_create, "Creates a consumer group."),
        define_command("xgroup|setid key group <id | $> [ENTRIESREAD entries-read:integer]", -5, WRITE, WRITE_SECOND_ARGUMENT, group::handle_setid, "Sets the ID after which a group reads."),
        define_command("xgroup|destroy key group", 4, WRITE, DELETE_SECOND_ARGUMENT, group::handle_destroy, "Deletes a consumer group."),
        define_command("xgroup|createconsumer key group consumer", 5, DENY_OOM, INSERT_SECOND_ARGUMENT, group::handle_createconsumer, "Creates a consumer."),
        define_command("xgroup|delconsumer key group consumer", 5, WRITE, DELETE_SECOND_ARGUMENT, group::handle_delconsumer, "Deletes a consumer and its pending entries."),
        define_container("xinfo", "Inspects a stream."),
        define_command("xinfo|stream key [FULL [COUNT count]]", -3, READ, READ_SECOND_ARGUMENT, info::handle_stream, "Describes a stream."),
        define_command("xinfo|groups key", 3, READ, READ_SECOND_ARGUMENT, info::handle_groups, "Describes a stream's consumer groups."),
        define_command("xinfo|consumers key group", 4, READ, READ_SECOND_ARGUMENT, info::handle_consumers, "Describes a group's consumers.").with_tips(&[NONDETERMINISTIC]),
    ];
    CommandGroup { name: "stream", acl_category: Some("stream"), commands }
}

/// Returns the Unix time of the command. IDs and delivery times use it, because clients compare them with their clocks.
#[inline]
fn get_unix_time_ms(context: &CommandContext) -> i64 {
    context.server.store.clock.to_unix_ms(context.store.get_time_ms()).max(0)
}

/// Returns the group `group_name` of `stream`, or the error of the commands that take a missing key for a missing group.
#[inline]
fn require_group<'g>(
    stream: &'g Stream,
    key: HashedKey,
    group_name: &[u8],
) -> CommandResult<&'g ConsumerGroup> {
    stream
        .get_group(group_name)
        .ok_or_else(|| CommandError::with_code(describe_missing_group(key, group_name)))
}

fn describe_missing_group(key: HashedKey, group_name: &[u8]) -> String {
    let (key_name, group_name) = (truncate_for_message(key.bytes()), truncate_for_message(group_name));
    format!("NOGROUP No such key '{key_name}' or consumer group '{group_name}'")
}

/// Returns the error of XGROUP and XINFO for an existing stream that lacks the group `group_name`.
fn create_no_group_error(key: HashedKey, group_name: &[u8]) -> CommandError {
    let (key_name, group_name) = (truncate_for_message(key.bytes()), truncate_for_message(group_name));
    CommandError::with_code(format!(
        "NOGROUP No such consumer group '{group_name}' for key name '{key_name}'"
    ))
}

#[inline]
fn write_id(reply: &mut ReplyWriter, id: StreamId) {
    reply.write_bulk(id.to_text());
}

/// Writes a delivery count or another counter. None exceeds the range of a RESP integer.
fn write_counter(reply: &mut ReplyWriter, counter: u64) {
    reply.write_integer(counter.try_into().unwrap_or(i64::MAX));
}

/// Writes `entry` as its ID and its fields. The caller must append `extra_element_count` more elements.
#[inline]
fn write_entry(reply: &mut ReplyWriter, entry: StreamEntry, extra_element_count: usize) {
    reply.write_array_header(2 + extra_element_count);
    write_id(reply, entry.id);
    let fields = entry.decode_fields();
    let (string_count, strings) = fields.iter_strings();
    reply.write_array_header(string_count);
    strings.for_each(|string| reply.write_bulk(string));
}

#[inline]
fn write_entries(reply: &mut ReplyWriter, selection: &EntrySelection) {
    reply.write_array_header(selection.count_entries());
    for entry in selection.iter() {
        write_entry(reply, entry, 0);
        if is_reply_rejected(reply) {
            break;
        }
    }
}

/// Returns true if `reply` is too large to be sent, so that reading more entries would only waste time and memory.
#[inline]
fn is_reply_rejected(reply: &ReplyWriter) -> bool {
    reply.missing_bytes() > 0 && reply.exceeds_hard_limit()
}
