//! Hashes, lists, sets, sorted sets and streams.
//!
//! Each starts in a *packed* encoding, a contiguous byte string that the store keeps in a record and compresses
//! like a string value. Beyond a size limit it converts permanently to a *large* encoding on the heap. Large
//! encodings store elements contiguously in pages, so a short element needs neither a pointer nor an allocation.
//! Their long elements are compressed one by one.

pub mod blob;
mod containers;
mod direction;
mod encoding;
mod hash;
mod large_sorted_set;
mod list;
mod set;
mod sorted_set;
pub mod stream;
#[cfg(test)]
mod tests;
pub(super) mod validate;

pub(super) use containers::packed::{encode_length_prefix, split_length_prefixed};
pub use containers::packed_bytes::PackedBytes;
pub use containers::packed_integers::PackedIntegers;
pub(super) use containers::page_deque::{CompressionProgress, EntryCompressor, PageDeque};
pub use containers::stored_entry::StoredEntry;
pub use direction::SequenceEnd;
pub use encoding::{Collection, KeyedEncoding, LargeEncoding};
pub use hash::{Hash, LargeHash};
pub(super) use large_sorted_set::LargeSortedSet;
pub use list::List;
pub use set::{LargeSet, Set, SetMember};
pub use sorted_set::SortedSet;
