//! Replaces `luaS_newlstr`, the function through which Lua creates every string.
//!
//! Lua 5.1 hashes at most 32 bytes of a string. Long keys and values that differ in a few bytes would share one
//! bucket, and reading them would take quadratic time.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use mlua_sys::{self as ffi, lua_State};
use xxhash_rust::xxh3::xxh3_64;

use super::layout::{StringHeader, ThreadState};
use super::vm::{get_context, schedule_hook};

/// Up to this length the hash function is Redis's, which gives tables the same iteration order.
const MAX_COMPATIBLE_HASH_BYTES: usize = 256;
/// An instruction that creates a string of this length can use much time and memory, so the limits are checked next.
const LONG_STRING_BYTES: usize = 16 * 1024;
/// The garbage collector's two white colors. One is current, and an object of the other is awaiting the sweep.
const WHITE_BITS: u8 = 0b11;

unsafe extern "C-unwind" {
    #[link_name = "luaM_realloc_"]
    fn reallocate(
        state: *mut lua_State,
        block: *mut c_void,
        old_bytes: usize,
        new_bytes: usize,
    ) -> *mut c_void;
    #[link_name = "luaS_resize"]
    fn resize_string_table(state: *mut lua_State, bucket_count: c_int);
}

fn hash_string(text: &[u8]) -> u32 {
    if text.len() > MAX_COMPATIBLE_HASH_BYTES {
        return xxh3_64(text) as u32;
    }
    text.iter().rfold(text.len() as u32, |hash, &byte| {
        hash ^ (hash << 5).wrapping_add(hash >> 2).wrapping_add(byte.into())
    })
}

/// Returns the string object for the `text_len` bytes at `text_pointer`, creating it if there is none.
// SAFETY: `config.h` renames Lua's definition, whose signature this matches.
#[unsafe(export_name = "luaS_newlstr")]
unsafe extern "C-unwind" fn intern_string(
    state: *mut lua_State,
    text_pointer: *const u8,
    text_len: usize,
) -> *mut StringHeader {
    // SAFETY: Lua passes a live state and `text_len` readable bytes, or null for none. Every object in a bucket is
    // a string, and neither `reallocate` nor `schedule_hook` changes the buckets.
    unsafe {
        let text = if text_len == 0 { &[] } else { slice::from_raw_parts(text_pointer, text_len) };
        if text_len >= LONG_STRING_BYTES {
            get_context(state).record_long_string(text_len);
            schedule_hook(state, 1);
        }
        let hash = hash_string(text);
        let global_state = (*state.cast::<ThreadState>()).global_state;
        let bucket_count = (*global_state).bucket_count;
        let bucket = (*global_state).buckets.add(hash as usize & (bucket_count as usize - 1));
        let current_white = (*global_state).current_color & WHITE_BITS;

        let mut string = *bucket;
        while !string.is_null() {
            if (*string).hash == hash
                && slice::from_raw_parts(string.add(1).cast::<u8>(), (*string).text_len) == text
            {
                let is_awaiting_sweep = (*string).color & (current_white ^ WHITE_BITS) != 0;
                if is_awaiting_sweep {
                    (*string).color ^= WHITE_BITS;
                }
                return string;
            }
            string = (*string).next;
        }

        let string: *mut StringHeader =
            reallocate(state, ptr::null_mut(), 0, size_of::<StringHeader>() + text_len + 1).cast();
        string.write(StringHeader {
            next: *bucket,
            type_tag: ffi::LUA_TSTRING as u8,
            color: current_white,
            keyword_index: 0,
            hash,
            text_len,
        });
        let string_bytes = string.add(1).cast::<u8>();
        string_bytes.copy_from_nonoverlapping(text.as_ptr(), text_len);
        string_bytes.add(text_len).write(0);
        *bucket = string;
        (*global_state).string_count += 1;
        if (*global_state).string_count > bucket_count as u32 {
            resize_string_table(state, 2 * bucket_count);
        }
        string
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_byte_of_a_string_affects_its_hash() {
        for text_len in [31, 64, MAX_COMPATIBLE_HASH_BYTES, 1000] {
            let hash_with_changed_byte = |offset| {
                let mut text = vec![b'a'; text_len];
                text[offset] = b'b';
                hash_string(&text)
            };
            assert_eq!((0..text_len).map(hash_with_changed_byte).collect::<HashSet<_>>().len(), text_len);
        }
    }
}
