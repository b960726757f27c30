//! Value types, and the heap objects that hold values too large for a record.

use std::sync::Arc;

use super::types::blob::Blob;
use super::types::stream::{LargeStream, Stream};
use super::types::{
    Collection, Hash, LargeEncoding, LargeHash, LargeSet, LargeSortedSet, List, PageDeque, Set, SortedSet,
};
use crate::codec::FrameSet;
use crate::memory::{KeyReference, MemoryBudget, MemoryCategory, MemoryCharge};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    String,
    List,
    Set,
    SortedSet,
    Hash,
    Stream,
}

impl ValueType {
    pub const ALL: [Self; 6] =
        [Self::String, Self::List, Self::Set, Self::SortedSet, Self::Hash, Self::Stream];

    /// Returns the type's name as TYPE reports it.
    pub fn as_str(self) -> &'static str {
        ["string", "list", "set", "zset", "hash", "stream"][self as usize]
    }

    /// Decodes a record's type field. Values beyond `ALL` denote strings that have metadata or were edited.
    #[inline]
    pub(super) fn from_bits(bits: u8) -> Self {
        Self::ALL.get(usize::from(bits)).copied().unwrap_or(Self::String)
    }
}

/// A heap-allocated value. It is copy-on-write: a writer clones it if a reader still holds a reference.
#[derive(Clone)]
pub enum HeapValue {
    String(Arc<Blob>),
    List(Arc<List<'static>>),
    Set(Arc<Set<'static>>),
    SortedSet(Arc<SortedSet<'static>>),
    Hash(Arc<Hash<'static>>),
    Stream(Arc<Stream<'static>>),
}

/// A collection type that the store can hold.
pub trait StorableCollection {
    type Encoding: LargeEncoding;
    const VALUE_TYPE: ValueType;
    fn wrap_in_heap_value(shared: SharedCollection<Self>) -> HeapValue;
    fn downcast_ref(value: &HeapValue) -> Option<&SharedCollection<Self>>;
    fn downcast_mut(value: &mut HeapValue) -> Option<&mut SharedCollection<Self>>;
}

/// The collection type `C`, borrowing its packed bytes for `'a`.
pub type CollectionOf<'a, C> = Collection<'a, <C as StorableCollection>::Encoding>;
pub type SharedCollection<C> = Arc<CollectionOf<'static, C>>;

macro_rules! storable {
    ($($name:ident: $encoding:ident),*) => {
        $(impl StorableCollection for $name<'static> {
            type Encoding = $encoding;
            const VALUE_TYPE: ValueType = ValueType::$name;

            fn wrap_in_heap_value(shared: Arc<Self>) -> HeapValue {
                HeapValue::$name(shared)
            }

            fn downcast_ref(large: &HeapValue) -> Option<&Arc<Self>> {
                if let HeapValue::$name(shared) = large { Some(shared) } else { None }
            }

            fn downcast_mut(large: &mut HeapValue) -> Option<&mut Arc<Self>> {
                if let HeapValue::$name(shared) = large { Some(shared) } else { None }
            }
        })*

        impl HeapValue {
            pub fn get_value_type(&self) -> ValueType {
                match self {
                    Self::String(_) => ValueType::String,
                    $(Self::$name(_) => ValueType::$name,)*
                }
            }

            pub fn get_heap_bytes(&self) -> usize {
                match self {
                    Self::String(blob) => blob.get_heap_bytes(),
                    $(Self::$name(collection) => collection.get_heap_bytes(),)*
                }
            }

            /// Returns the pages of a large collection.
            #[inline]
            pub(super) fn as_pages(&self) -> Option<&PageDeque> {
                match self {
                    Self::String(_) => None,
                    $(Self::$name(collection) => collection.as_pages(),)*
                }
            }

            /// Returns the pages of a large collection for compression, after cloning it if it is shared.
            pub(super) fn as_pages_mut(&mut self) -> Option<&mut PageDeque> {
                match self {
                    Self::String(_) => None,
                    $(Self::$name(collection) => Some(Arc::make_mut(collection).convert_to_pages()),)*
                }
            }

            pub(super) fn is_shared(&self) -> bool {
                match self {
                    Self::String(blob) => Arc::strong_count(blob) > 1,
                    $(Self::$name(collection) => Arc::strong_count(collection) > 1,)*
                }
            }

            /// Returns an estimate of the number of allocations that dropping the value frees.
            pub(super) fn count_elements(&self) -> usize {
                match self {
                    Self::String(blob) => blob.len() / super::types::blob::BLOB_BLOCK_BYTES,
                    $(Self::$name(collection) => collection.len(),)*
                }
            }
        }
    };
}

storable!(List: PageDeque, Set: LargeSet, SortedSet: LargeSortedSet, Hash: LargeHash, Stream: LargeStream);

impl HeapValue {
    /// Returns the frames of a collection's compressed elements.
    #[inline]
    pub(super) fn get_frames(&self) -> Option<&FrameSet> {
        self.as_pages()?.get_frames()
    }

    /// Returns the earliest expiry time of a hash's fields.
    #[inline]
    pub(super) fn get_next_field_expiry(&self) -> Option<u64> {
        Hash::downcast_ref(self)?.get_next_field_expiry()
    }
}

/// A heap-allocated value, with its most recently accounted size.
pub struct HeapObject {
    pub value: HeapValue,
    pub footprint: ValueFootprint,
    /// Set once the value has been submitted for background compression.
    pub is_queued_for_compression: bool,
    /// Excludes a blob's bytes: a blob has its own charge, which lasts while any reply references it.
    charge: MemoryCharge,
    /// Declared after `value`, so that a blob that no reply references is freed without being marked as removed.
    blob_reference: Option<KeyReference>,
}

/// A value's uncompressed and stored sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ValueFootprint {
    pub raw_bytes: usize,
    pub stored_bytes: usize,
}

impl HeapObject {
    pub fn new(budget: &Arc<MemoryBudget>, value: HeapValue) -> Box<Self> {
        let charge = budget.charge_bytes(MemoryCategory::HeapObjects, 0);
        let mut object = Box::new(Self {
            value,
            footprint: ValueFootprint::default(),
            is_queued_for_compression: false,
            charge,
            blob_reference: None,
        });
        object.update_blob_reference();
        object.update_footprint();
        object
    }

    /// Call this after the blob may have been replaced, so that the previous one is marked as removed.
    pub fn update_blob_reference(&mut self) {
        if let HeapValue::String(blob) = &self.value {
            self.blob_reference = Some(KeyReference::new(blob.create_handle()));
        }
    }

    /// Returns the value's current footprint. A collection's size is rounded up by at most 1/32, so that most edits
    /// update no shared counter.
    pub fn measure_footprint(&self) -> ValueFootprint {
        if let HeapValue::String(blob) = &self.value {
            return ValueFootprint { raw_bytes: blob.len(), stored_bytes: blob.get_heap_bytes() };
        }
        let exact_bytes = size_of::<Self>() + self.value.get_heap_bytes();
        let saved_bytes = self.value.get_frames().map_or(0, FrameSet::get_saved_bytes);
        let round_up = |size_bytes: usize| size_bytes.next_multiple_of(1 << (size_bytes.ilog2() - 5));
        ValueFootprint { raw_bytes: round_up(exact_bytes + saved_bytes), stored_bytes: round_up(exact_bytes) }
    }

    /// Returns the charged memory of the object and its value.
    pub fn get_memory_bytes(&self) -> usize {
        let is_string = self.value.get_value_type() == ValueType::String;
        self.footprint.stored_bytes + if is_string { size_of::<Self>() } else { 0 }
    }

    pub fn update_footprint(&mut self) {
        self.footprint = self.measure_footprint();
        self.charge.set_size(if self.value.get_value_type() == ValueType::String {
            size_of::<Self>()
        } else {
            self.footprint.stored_bytes
        });
    }
}
