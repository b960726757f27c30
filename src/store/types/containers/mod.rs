//! The data structures that collections are built from.

pub mod footprint;
pub mod packed;
pub mod packed_bytes;
pub mod packed_integers;
pub mod page;
pub mod page_deque;
pub mod paged_map;
pub mod rank_tree;
pub mod stored_entry;
pub mod table;
pub mod table_index;
