//! The error type of store operations.

use std::io;

/// Why an operation failed. A failed operation changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreError {
    WrongType,
    KeyTooLong,
    /// A string would grow past [the limit](super::Store::get_max_string_bytes).
    StringTooLong,
    /// The caller must unlock its keys, [reserve](super::reserve_for_command) this many bytes, and retry.
    RetryWithMemory(usize),
    /// The policy allows no more evictions, or the request would not fit in an empty cache.
    OutOfMemory,
    /// The command needs more temporary memory than is free, and more than its quota.
    ScratchTooLarge,
    /// Reading the value from the disk tier failed. The key still exists.
    DiskRead(io::ErrorKind),
}
