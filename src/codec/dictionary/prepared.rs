//! Prepared dictionaries and their lifetimes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::evaluation::{COMMON_STRINGS_ID, CandidateDictionary};
use super::ref_count::StripedRefCount;
use crate::codec::formats::FrameEncoding;
use crate::codec::formats::zstd::{DecodingTables, EncodingTables};
use crate::memory::{MemoryBudget, MemoryCategory, MemoryCharge};

/// The decoding half of a dictionary. It keeps its registry slot until its reference count is zero.
pub struct DecoderDictionary {
    pub tables: DecodingTables,
    /// One reference for each stored frame, plus one until the dictionary is retired.
    pub ref_count: StripedRefCount,
    pub mean_value_len: usize,
    has_successor: AtomicBool,
    /// The number of open import streams that can still deliver frames for this dictionary.
    pub import_stream_count: AtomicUsize,
    charge: MemoryCharge,
}

impl DecoderDictionary {
    /// Creates a decode-only dictionary with a reference count of 1.
    pub fn from_received_tables(
        tables: DecodingTables,
        mean_value_len: usize,
        budget: &Arc<MemoryBudget>,
    ) -> Arc<Self> {
        let dictionary = Self::new(tables, mean_value_len, budget);
        dictionary.ref_count.merge_stripes();
        dictionary
    }

    fn new(tables: DecodingTables, mean_value_len: usize, budget: &Arc<MemoryBudget>) -> Arc<Self> {
        let charge = budget.charge_bytes(MemoryCategory::Compression, tables.get_memory_bytes());
        Arc::new(Self {
            tables,
            ref_count: StripedRefCount::new(),
            mean_value_len,
            has_successor: false.into(),
            import_stream_count: 0.into(),
            charge,
        })
    }

    /// Returns true if the dictionary was built from whole samples, as in 0.1.0, and may hold fragments of deleted values.
    pub fn is_legacy(&self) -> bool {
        self.tables.get_dictionary_id() != COMMON_STRINGS_ID
    }

    pub fn has_successor(&self) -> bool {
        self.has_successor.load(Relaxed)
    }

    pub fn mark_superseded(&self) {
        self.has_successor.store(true, Relaxed);
    }

    /// Estimates the raw bytes that depend on this dictionary. Returns `usize::MAX` while an import stream uses it.
    pub fn estimate_dependent_bytes(&self) -> usize {
        if self.import_stream_count.load(Relaxed) > 0 {
            return usize::MAX;
        }
        self.ref_count.estimate_count().saturating_sub(1) * self.mean_value_len
    }

    pub fn get_memory_bytes(&self) -> usize {
        self.charge.size_bytes()
    }
}

/// The encoding half of a dictionary. Its tables are the larger ones, and are freed as soon as it is retired.
pub struct EncoderDictionary {
    pub(super) dictionary: Arc<DecoderDictionary>,
    slot: u8,
    tables: EncodingTables,
    charge: MemoryCharge,
}

impl EncoderDictionary {
    pub(super) fn new(
        CandidateDictionary { encoding_tables, decoding_tables, mean_value_len }: CandidateDictionary,
        slot: u8,
        budget: &Arc<MemoryBudget>,
    ) -> Self {
        let charge = budget.charge_bytes(MemoryCategory::Compression, encoding_tables.get_memory_bytes());
        Self {
            dictionary: DecoderDictionary::new(decoding_tables, mean_value_len, budget),
            slot,
            charge,
            tables: encoding_tables,
        }
    }

    pub fn slot(&self) -> u8 {
        self.slot
    }

    pub fn as_encoding(&self) -> FrameEncoding<'_> {
        FrameEncoding::Dictionary(self.slot, &self.tables)
    }

    /// Adds a reference for a new frame. Returns false if the dictionary has already been freed from its slot.
    pub fn retain_dictionary(&self) -> bool {
        self.dictionary.ref_count.increment_count()
    }

    /// Returns the memory of both the encoding tables and the [`DecoderDictionary`].
    pub(super) fn get_total_memory_bytes(&self) -> usize {
        self.get_memory_bytes() + self.dictionary.get_memory_bytes()
    }

    /// Returns the memory of the encoding tables only.
    pub(super) fn get_memory_bytes(&self) -> usize {
        self.charge.size_bytes()
    }
}
