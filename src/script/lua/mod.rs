//! A safe interface to Lua 5.1, over mlua's C bindings. All of the engine's `unsafe` is here.
//!
//! mlua's own safe interface is unsuitable: its allocator has a fixed limit, whereas this one reclaims memory
//! from the store, and its Rust errors reach a script as opaque objects, whereas Redis's are strings and tables.
//!
//! A Lua error unwinds through C and Rust frames, running their destructors, to the nearest protected call.
//! Any method of [`LuaStack`] that pushes a value or allocates may raise one.
#![allow(unsafe_code)]

#[cfg(panic = "abort")]
compile_error!(
    "Lua errors unwind through Rust frames, so with `panic = \"abort\"` each would abort the process"
);

mod call;
mod compile;
mod error;
mod intern;
mod layout;
mod number;
mod stack;
mod table;
mod unwind;
mod vm;

pub use call::{NativeFunction, RegistryRef};
pub use number::{FormattedNumber, truncate_to_i64};
pub use stack::{LuaStack, LuaValue, StackIndex};
pub use vm::{HostSlot, LuaVm};
