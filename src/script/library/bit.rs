//! The `bit` library: operations on signed 32-bit integers.

use super::{FunctionTable, return_value};
use crate::script::lua::{LuaStack, LuaValue, StackIndex};

pub const FUNCTIONS: FunctionTable = &[
    (c"arshift", |stack| apply_shift(stack, i32::wrapping_shr)),
    (c"band", |stack| fold_arguments(stack, |left, right| left & right)),
    (c"bnot", |stack| return_i32(stack, !read_i32_argument(stack, 1))),
    (c"bor", |stack| fold_arguments(stack, |left, right| left | right)),
    (c"bswap", |stack| return_i32(stack, read_i32_argument(stack, 1).swap_bytes())),
    (c"bxor", |stack| fold_arguments(stack, |left, right| left ^ right)),
    (c"lshift", |stack| apply_shift(stack, i32::wrapping_shl)),
    (c"rol", |stack| apply_shift(stack, i32::rotate_left)),
    (c"ror", |stack| apply_shift(stack, i32::rotate_right)),
    (c"rshift", |stack| {
        apply_shift(stack, |bits, shift_count| bits.cast_unsigned().wrapping_shr(shift_count).cast_signed())
    }),
    (c"tobit", |stack| return_i32(stack, read_i32_argument(stack, 1))),
    (c"tohex", handle_tohex),
];

/// Returns the argument at `index`, rounded to an integer, modulo 2^32.
fn read_i32_argument(stack: &LuaStack, index: StackIndex) -> i32 {
    // Adding 2^52 + 2^51 moves the integer to the low bits. Beyond 2^51 the result is wrong, exactly as in Redis.
    (stack.get_number_argument(index) + (3_u64 << 51) as f64).to_bits() as i32
}

fn return_i32(stack: &LuaStack, bits: i32) -> StackIndex {
    return_value(stack, LuaValue::Number(bits.into()))
}

fn fold_arguments(stack: &LuaStack, combine: fn(i32, i32) -> i32) -> StackIndex {
    return_i32(
        stack,
        (2..=stack.get_top())
            .map(|index| read_i32_argument(stack, index))
            .fold(read_i32_argument(stack, 1), combine),
    )
}

fn apply_shift(stack: &LuaStack, shift: fn(i32, u32) -> i32) -> StackIndex {
    return_i32(stack, shift(read_i32_argument(stack, 1), read_i32_argument(stack, 2).cast_unsigned()))
}

/// Implements `bit.tohex(value [, digit_count])`. A negative `digit_count` selects uppercase.
fn handle_tohex(stack: &mut LuaStack) -> StackIndex {
    let value = read_i32_argument(stack, 1);
    let digit_count = if stack.get_top() > 1 { read_i32_argument(stack, 2) } else { 8 };
    let hex_digits = if digit_count < 0 { format!("{value:08X}") } else { format!("{value:08x}") };
    return_value(
        stack,
        LuaValue::String(&hex_digits.as_bytes()[8 - digit_count.unsigned_abs().min(8) as usize..]),
    )
}
