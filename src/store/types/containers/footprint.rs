//! Allocation sizes, including allocator rounding.

pub use crate::sys::allocator::round_to_size_class;

/// Returns the allocation size of an array of `capacity` items.
pub fn get_array_bytes<T>(capacity: usize) -> usize {
    round_to_size_class(capacity * size_of::<T>())
}

/// Returns the allocation size of a `Box<T>`.
pub fn get_box_bytes<T>() -> usize {
    get_array_bytes::<T>(1)
}
