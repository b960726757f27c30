//! BITOP, which combines strings bit by bit. Shorter sources are padded with zeros.

use super::EMPTY_STRING;
use crate::command::handlers::collection::ScratchMemory;
use crate::command::handlers::key::delete_key;
use crate::command::handlers::prelude::*;
use crate::store::{ExpiryUpdate, StoreGuard, ValueType, run_with_simd};

pub fn handle_bitop(context: &mut CommandContext) -> CommandResult {
    let source_count = context.args.len() - 3;
    match OptionKeyword::new(&context.args[1]).as_bytes() {
        b"AND" => fold_all_sources(context, u8::MAX, |result, byte| result & byte),
        b"OR" => fold_all_sources(context, 0, |result, byte| result | byte),
        b"ONE" if source_count > 2 => store_combination(context, 0, find_unique_bits),
        // ONE of two sources is their XOR, which needs no second buffer.
        b"XOR" | b"ONE" => fold_all_sources(context, 0, |result, byte| result ^ byte),
        b"NOT" if source_count == 1 => fold_all_sources(context, 0, |_, byte| !byte),
        b"NOT" => Err(CommandError::other("BITOP NOT must be called with a single source key.")),
        operation @ (b"DIFF" | b"DIFF1" | b"ANDOR") if source_count == 1 => {
            Err(CommandError::other(format!(
                "BITOP {} must be called with at least two source keys.",
                truncate_for_message(operation)
            )))
        }
        b"DIFF" => combine_first_with_union(context, |union, first| first & !union),
        b"DIFF1" => combine_first_with_union(context, |union, first| union & !first),
        b"ANDOR" => combine_first_with_union(context, |union, first| first & union),
        _ => Err(CommandError::Syntax),
    }
}

fn fold_all_sources(
    context: &mut CommandContext,
    initial_byte: u8,
    combine_bytes: impl Fn(u8, u8) -> u8,
) -> CommandResult {
    store_combination(context, initial_byte, |store, source_keys, result| {
        fold_sources(store, source_keys, result, combine_bytes)
    })
}

/// Stores `combine_bytes(union, first)`, where `union` is the OR of all sources after the first.
fn combine_first_with_union(
    context: &mut CommandContext,
    combine_bytes: impl Fn(u8, u8) -> u8,
) -> CommandResult {
    store_combination(context, 0, |store, source_keys, result| {
        fold_sources(store, &source_keys[1..], result, |union, byte| union | byte)?;
        fold_sources(store, &source_keys[..1], result, combine_bytes)
    })
}

/// Sets the bits of `result` that are set in exactly one source.
fn find_unique_bits(store: &mut StoreGuard, source_keys: &[HashedKey], result: &mut [u8]) -> CommandResult {
    let mut union = vec![0; result.len()];
    for &key in source_keys {
        visit_chunks(
            store,
            key,
            #[inline(always)]
            |offset, chunk| {
                for ((unique, union), byte) in
                    result[offset..].iter_mut().zip(&mut union[offset..]).zip(chunk)
                {
                    *unique = *unique & !byte | byte & !*union;
                    *union |= byte;
                }
            },
        )?;
    }
    Ok(())
}

fn fold_sources(
    store: &mut StoreGuard,
    source_keys: &[HashedKey],
    result: &mut [u8],
    combine_bytes: impl Fn(u8, u8) -> u8,
) -> CommandResult {
    for &key in source_keys {
        let source_len = visit_chunks(
            store,
            key,
            #[inline(always)]
            |offset, chunk| {
                for (result, byte) in result[offset..].iter_mut().zip(chunk) {
                    *result = combine_bytes(*result, *byte);
                }
            },
        )?;
        result[source_len..].iter_mut().for_each(|result| *result = combine_bytes(*result, 0));
    }
    Ok(())
}

/// Calls `visit`, compiled for vector instructions, with the offset and the bytes of each part of the string at
/// `key`. Returns the string's length.
fn visit_chunks(
    store: &mut StoreGuard,
    key: HashedKey,
    mut visit: impl FnMut(usize, &[u8]),
) -> CommandResult<usize> {
    let bitmap = store.get_string(key)?.unwrap_or(EMPTY_STRING);
    let mut offset = 0;
    bitmap.visit_range(0..bitmap.len(), |chunk| {
        run_with_simd(
            #[inline(always)]
            || visit(offset, chunk),
        );
        offset += chunk.len();
    });
    Ok(offset)
}

/// Calls `combine` with the source keys and a buffer of `initial_byte` that is as long as the longest source, and
/// stores the buffer.
fn store_combination(
    context: &mut CommandContext,
    initial_byte: u8,
    combine: impl FnOnce(&mut StoreGuard, &[HashedKey], &mut [u8]) -> CommandResult,
) -> CommandResult {
    let target_key = context.declared_keys[0];
    let source_keys = &context.declared_keys[1..];
    let result_len = source_keys.iter().try_fold(0, |result_len, &key| {
        context.store.get_string_len(key).map(|source_len| source_len.max(result_len))
    })?;
    // A second buffer is needed by `combine`, and after that by the store, which copies the result.
    ScratchMemory::with_bytes(context.store, 2 * result_len)?;
    let mut result = vec![initial_byte; result_len];
    combine(context.store, source_keys, &mut result)?;
    if result.is_empty() {
        delete_key(context, target_key);
    } else {
        let old_type = context.get_overwrite_type(target_key);
        context.store.set_string(target_key, &result, ExpiryUpdate::Never)?;
        context.notify_overwrite(target_key, old_type, Some(ValueType::String));
        context.notify_keyspace_event(EventClasses::STRING, "set", target_key);
    }
    context.reply.write_count(result_len);
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn set_operations_compare_the_first_source_with_the_others() {
        assert_transcript(
            r#"
            MSET a "\x0f\x80" b "\x33" c "\x55"   -> OK
            BITOP DIFF out a b c                  -> 2
            GET out                               -> "\x08\x80"
            BITOP DIFF1 out a b c                 -> 2
            GET out                               -> "p\x00"
            BITOP ANDOR out a b c                 -> 2
            GET out                               -> "\x07\x00"
            BITOP ONE out a b c                   -> 2
            GET out                               -> "h\x80"
            BITOP andor out a                     -> ERR BITOP ANDOR must be called with at least two source keys.
        "#,
        );
    }

    #[test]
    fn shorter_operands_are_padded_with_zeros() {
        assert_transcript(
            r#"
            MSET a "\x0f\xff" b "\x3c"   -> OK
            BITOP AND out a b            -> 2
            GET out                      -> "\x0c\x00"
            BITOP XOR a a b              -> 2
            BITOP NOT out a              -> 2
            GET out                      -> "\xcc\x00"
            BITOP OR out none            -> 0
            EXISTS out                   -> 0
        "#,
        );
    }
}
