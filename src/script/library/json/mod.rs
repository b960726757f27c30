//! The `cjson` library: its functions and settings.
//!
//! JSON crates require UTF-8 and strict numbers, but Lua strings are bytes, and scripts match on cjson's errors.

mod decode;
mod encode;

use std::ffi::CStr;
use std::ops::RangeInclusive;

use super::{FunctionTable, return_value, truncate_for_message};
use crate::script::MAX_NESTING_DEPTH;
use crate::script::lua::{FormattedNumber, LuaStack, LuaValue, StackIndex};

pub const FUNCTIONS: FunctionTable = &[
    (c"decode", decode::decode_json),
    (c"encode", encode::encode_json),
    (c"new", |stack| {
        stack.push_field(stack.push_globals(), c"cjson");
        1
    }),
    (c"decode_invalid_numbers", |stack| {
        configure_boolean_setting(stack, |settings| &mut settings.decodes_invalid_numbers)
    }),
    (c"decode_max_depth", |stack| {
        configure_integer_setting(stack, 1, DEPTH_RANGE, |settings| &mut settings.decode_max_depth)
    }),
    (c"encode_invalid_numbers", handle_encode_invalid_numbers),
    (c"encode_keep_buffer", |stack| configure_boolean_setting(stack, |settings| &mut settings.keeps_buffer)),
    (c"encode_max_depth", |stack| {
        configure_integer_setting(stack, 1, DEPTH_RANGE, |settings| &mut settings.encode_max_depth)
    }),
    (c"encode_number_precision", |stack| {
        configure_integer_setting(stack, 1, 1..=14, |settings| &mut settings.number_precision)
    }),
    (c"encode_sparse_array", |stack| {
        configure_boolean_setting(stack, |settings| &mut settings.encodes_sparse_as_object)
            + configure_integer_setting(stack, 2, SIZE_RANGE, |settings| &mut settings.sparse_ratio)
            + configure_integer_setting(stack, 3, SIZE_RANGE, |settings| &mut settings.sparse_safe_index)
    }),
];

pub const CONSTANTS: &[(&CStr, LuaValue)] = &[
    (c"null", LuaValue::Null),
    (c"_NAME", LuaValue::String(b"cjson")),
    (c"_VERSION", LuaValue::String(b"2.1.0")),
];

/// Pairs of the character after a backslash and the byte that it encodes.
const ESCAPES: [(u8, u8); 8] = [
    (b'"', b'"'),
    (b'\\', b'\\'),
    (b'/', b'/'),
    (b'b', 8),
    (b'f', 12),
    (b'n', b'\n'),
    (b'r', b'\r'),
    (b't', b'\t'),
];

const DEPTH_RANGE: RangeInclusive<usize> = 1..=i32::MAX as usize;
const SIZE_RANGE: RangeInclusive<usize> = 0..=i32::MAX as usize;

/// The cjson settings, which are reset for each script.
#[derive(Clone, Copy)]
pub struct JsonSettings {
    decodes_invalid_numbers: bool,
    decode_max_depth: usize,
    encodes_invalid_numbers: bool,
    encodes_invalid_as_null: bool,
    encode_max_depth: usize,
    /// Stored but unused: in cjson it tunes an allocation that a script cannot observe.
    keeps_buffer: bool,
    number_precision: usize,
    /// An array is sparse if its last index exceeds both `sparse_safe_index` and `sparse_ratio` times its item count.
    encodes_sparse_as_object: bool,
    sparse_ratio: usize,
    sparse_safe_index: usize,
}

impl Default for JsonSettings {
    fn default() -> Self {
        Self {
            decodes_invalid_numbers: true,
            decode_max_depth: MAX_NESTING_DEPTH,
            encodes_invalid_numbers: false,
            encodes_invalid_as_null: false,
            encode_max_depth: MAX_NESTING_DEPTH,
            keeps_buffer: true,
            number_precision: FormattedNumber::MAX_PRECISION.into(),
            encodes_sparse_as_object: false,
            sparse_ratio: 2,
            sparse_safe_index: 10,
        }
    }
}

/// Sets the field that `select_field` returns to `new_value`, if there is one, and returns its current value.
fn update_setting<T: Copy>(
    stack: &LuaStack,
    select_field: fn(&mut JsonSettings) -> &mut T,
    new_value: Option<T>,
) -> T {
    let mut settings = stack.context.json_settings.borrow_mut();
    let setting = select_field(&mut settings);
    *setting = new_value.unwrap_or(*setting);
    *setting
}

fn configure_boolean_setting(
    stack: &mut LuaStack,
    select_field: fn(&mut JsonSettings) -> &mut bool,
) -> StackIndex {
    let new_value = match stack.get(1) {
        LuaValue::Nil => None,
        LuaValue::Boolean(is_enabled) => Some(is_enabled),
        _ => match stack.get_string_argument(1) {
            b"on" => Some(true),
            b"off" => Some(false),
            option => stack
                .raise_argument_error(1, format_args!("invalid option '{}'", truncate_for_message(option))),
        },
    };
    // Pad the stack, so that the result is not read as one of the up to three arguments.
    for _ in stack.get_top()..3 {
        stack.push(LuaValue::Nil);
    }
    return_value(stack, LuaValue::Boolean(update_setting(stack, select_field, new_value)))
}

fn configure_integer_setting(
    stack: &LuaStack,
    index: StackIndex,
    allowed_range: RangeInclusive<usize>,
    select_field: fn(&mut JsonSettings) -> &mut usize,
) -> StackIndex {
    let new_value = stack.get_optional_integer(index).map(|new_value| new_value as usize);
    if new_value.is_some_and(|new_value| !allowed_range.contains(&new_value)) {
        stack.raise_argument_error(
            index,
            format_args!("expected integer between {} and {}", allowed_range.start(), allowed_range.end()),
        );
    }
    return_value(stack, LuaValue::Number(update_setting(stack, select_field, new_value) as f64))
}

fn handle_encode_invalid_numbers(stack: &mut LuaStack) -> StackIndex {
    let new_value = (stack.get(1) != LuaValue::Nil).then(|| stack.get(1) == LuaValue::String(b"null"));
    if update_setting(stack, |settings| &mut settings.encodes_invalid_as_null, new_value) {
        return return_value(stack, LuaValue::String(b"null"));
    }
    configure_boolean_setting(stack, |settings| &mut settings.encodes_invalid_numbers)
}
