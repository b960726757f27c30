//! HyperLogLog commands, which estimate the number of distinct elements. A value is a string in Redis's format.

mod dense;
mod estimate;
mod sparse;
#[cfg(test)]
mod tests;
mod value;

use std::borrow::Cow;

use super::prelude::*;
use crate::cluster::{SlotState, compute_key_slot};
use crate::store::StringRef;
use crate::store::types::PackedBytes;
use dense::Registers;
use value::{CACHED_COUNT_OFFSET, FormatError, HEADER_BYTES, HyperLogLog, MAX_VALUE_BYTES};

const COUNT_KEYS: &[KeySpec] = &[KeyUsage::ReadAndCache.with_start_index(1)];
const MERGE_KEYS: &[KeySpec] = &[KeyUsage::ReadInsert.with_index(1), KeyUsage::Read.with_start_index(2)];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("pfadd key [element...]", -2, DENY_OOM | FAST | VERBATIM, INSERT_KEY, handle_pfadd, "Adds elements to a HyperLogLog."),
        define_command("pfcount key...", -2, READ | MAY_REPLICATE, COUNT_KEYS, handle_pfcount, "Estimates the number of distinct elements in the union of HyperLogLogs."),
        define_command("pfmerge destination [source...]", -2, DENY_OOM, MERGE_KEYS, handle_pfmerge, "Adds the elements of HyperLogLogs to another."),
    ];
    CommandGroup { name: "hyperloglog", acl_category: Some("hyperloglog"), commands }
}

impl From<FormatError> for CommandError {
    fn from(error: FormatError) -> Self {
        Self::with_code(match error {
            FormatError::InvalidHeader => "WRONGTYPE Key is not a valid HyperLogLog string value.",
            FormatError::InvalidRuns => "INVALIDOBJ Corrupted HLL object detected",
        })
    }
}

fn handle_pfadd(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let elements = context.args.skip(2);
    let is_changed = edit_hyperloglog(context, key, |hyperloglog| {
        elements.iter().try_fold(false, |is_changed, element| Ok(hyperloglog.insert(element)? | is_changed))
    })?;
    if is_changed {
        context.notify_keyspace_event(EventClasses::STRING, "pfadd", key);
    }
    context.reply.write_flag(is_changed);
    Ok(())
}

fn handle_pfcount(context: &mut CommandContext) -> CommandResult {
    let count = match *context.declared_keys {
        [key] => count_single_key(context, key)?,
        _ => merge_declared_keys(context)?.0.estimate_count(),
    };
    context.reply.write_integer(count);
    Ok(())
}

fn count_single_key(context: &mut CommandContext, key: HashedKey) -> CommandResult<i64> {
    let Some(hyperloglog) = context.store.get_string(key)?.map(read_hyperloglog).transpose()? else {
        return Ok(0);
    };
    if let Some(count) = hyperloglog.get_cached_count() {
        return Ok(count);
    }
    let count = hyperloglog.estimate_count()?;
    // A replica receives the cached count from its primary.
    let is_primary = (context.server.cluster.as_ref())
        .is_none_or(|cluster| cluster.get_slot_state(compute_key_slot(key.bytes())) == SlotState::Serve);
    if is_primary {
        store_cached_count(context, key, count);
    }
    Ok(count)
}

fn store_cached_count(context: &mut CommandContext, key: HashedKey, count: i64) {
    let count_bytes = count.to_le_bytes();
    context.store.set_read_mode(false);
    // A read must not fail for lack of memory, and the next PFCOUNT can compute the count again.
    let _: CommandResult<_> = context.store.edit_string(key, MAX_VALUE_BYTES, |bytes| {
        let Some(bytes) = bytes else { return Ok(false) };
        bytes[CACHED_COUNT_OFFSET..HEADER_BYTES].copy_from_slice(&count_bytes);
        Ok(true)
    });
    if context.store.has_pending_changes() {
        context.propagate("setrange", key, [CACHED_COUNT_OFFSET.to_string().as_bytes(), &count_bytes]);
    }
}

fn handle_pfmerge(context: &mut CommandContext) -> CommandResult {
    let key = context.declared_keys[0];
    let (registers, has_dense_source) = merge_declared_keys(context)?;
    edit_hyperloglog(context, key, |hyperloglog| {
        if has_dense_source {
            hyperloglog.replace_with_dense(&registers);
        } else {
            for (index, rank) in registers.iter_nonzero() {
                hyperloglog.raise_register(index, rank)?;
            }
        }
        Ok(true)
    })?;
    context.notify_keyspace_event(EventClasses::STRING, "pfadd", key);
    context.reply.write_ok();
    Ok(())
}

/// Returns the union of the command's keys, and true if any of them has the dense encoding.
fn merge_declared_keys(context: &mut CommandContext) -> CommandResult<(Box<Registers>, bool)> {
    let mut registers = Box::<Registers>::default();
    let mut has_dense_source = false;
    for &key in context.declared_keys {
        if let Some(text) = context.store.get_string(key)? {
            let hyperloglog = read_hyperloglog(text)?;
            hyperloglog.merge_into(&mut registers)?;
            has_dense_source |= hyperloglog.is_dense();
        }
    }
    Ok((registers, has_dense_source))
}

fn read_hyperloglog(text: StringRef<'_>) -> Result<HyperLogLog<Cow<'_, [u8]>>, FormatError> {
    if text.len() <= MAX_VALUE_BYTES {
        return HyperLogLog::from_bytes(text.to_contiguous());
    }
    let mut header = Vec::new();
    text.visit_range(0..HEADER_BYTES, |bytes| header.extend_from_slice(bytes));
    HyperLogLog::from_bytes(header).and(Err(FormatError::InvalidRuns))
}

/// Calls `edit`, which returns true for a change, on the HyperLogLog at `key`. Returns true if the key was
/// changed or created.
#[inline]
fn edit_hyperloglog(
    context: &mut CommandContext,
    key: HashedKey,
    edit: impl FnOnce(&mut HyperLogLog<PackedBytes>) -> Result<bool, FormatError>,
) -> CommandResult<bool> {
    let result = context.store.edit_string(key, MAX_VALUE_BYTES, |bytes| {
        let is_created = bytes.is_none();
        let mut hyperloglog = bytes.take().map_or(Ok(HyperLogLog::new()), HyperLogLog::from_bytes)?;
        let is_changed = edit(&mut hyperloglog)? | is_created;
        if is_changed {
            hyperloglog.invalidate_cached_count();
        }
        *bytes = Some(hyperloglog.into_bytes());
        Ok(is_changed)
    });
    if matches!(result, Err(CommandError::StringTooLong)) {
        // The header determines which error Redis returns.
        context.store.get_string(key)?.map(read_hyperloglog).transpose()?;
    }
    result
}
