//! `math.random`, implemented with POSIX's `rand48` so that a seed produces the same sequence as in Redis.

use super::{FunctionTable, return_value};
use crate::script::lua::{LuaStack, LuaValue, StackIndex};

pub const FUNCTIONS: FunctionTable = &[(c"random", handle_random), (c"randomseed", handle_randomseed)];

/// The generator's state, which persists across scripts.
#[derive(Clone, Copy)]
pub struct Rand48Generator(u64);

impl Default for Rand48Generator {
    fn default() -> Self {
        Self(0x1234_ABCD_330E)
    }
}

fn handle_randomseed(stack: &mut LuaStack) -> StackIndex {
    let seed = stack.get_integer_argument(1) as u32;
    stack.context.random_generator.set(Rand48Generator(u64::from(seed) << 16 | 0x330E));
    0
}

fn handle_random(stack: &mut LuaStack) -> StackIndex {
    const RAND_MAX: u64 = i32::MAX as u64;
    let state =
        stack.context.random_generator.get().0.wrapping_mul(0x5_DEEC_E66D).wrapping_add(0xB) % (1 << 48);
    stack.context.random_generator.set(Rand48Generator(state));
    let fraction = ((state >> 17) % RAND_MAX) as f64 / RAND_MAX as f64;

    let read_bound = |index| f64::from(stack.get_integer_argument(index) as i32);
    let (lower_bound, upper_bound) = match stack.get_top() {
        0 => return return_value(stack, LuaValue::Number(fraction)),
        1 => (1.0, read_bound(1)),
        2 => (read_bound(1), read_bound(2)),
        _ => stack.raise_error("wrong number of arguments"),
    };
    if lower_bound > upper_bound {
        stack.raise_argument_error(stack.get_top(), "interval is empty");
    }
    return_value(
        stack,
        LuaValue::Number((fraction * (upper_bound - lower_bound + 1.0)).floor() + lower_bound),
    )
}
