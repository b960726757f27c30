//! The current value classes and dictionaries, published as snapshots that workers read without a lock.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::evaluation::CandidateDictionary;
use super::limits::TrainingLimits;
use super::prepared::{DecoderDictionary, EncoderDictionary};
use super::profile::{NgramProfile, NgramSketch};
use super::samples::{MAX_POOL_BYTES, SamplingPurpose};
use super::value_class::{SamplingState, ValueClass};
use crate::codec::formats::zstd::DecodingTables;
use crate::codec::frame::DICTIONARY_SLOT_COUNT;
use crate::memory::MemoryBudget;

/// Slots reserved for classes that have no dictionary yet. Replacement and imported dictionaries cannot use them.
pub const RESERVED_SLOT_COUNT: usize = 12;
/// A value fits a dictionary poorly if its compression ratio is below this fraction of the class's ratio.
const POOR_FIT_RATIO: f64 = 0.75;

/// An immutable version of the registry.
#[derive(Clone)]
pub struct RegistrySnapshot {
    slots: [Option<Arc<DecoderDictionary>>; DICTIONARY_SLOT_COUNT],
    /// The default class is at index 0.
    pub(super) classes: Vec<ValueClass>,
    /// Samples of unclassified values, used to discover new classes.
    pub(super) discovery_sampling: Arc<SamplingState>,
}

impl RegistrySnapshot {
    fn new(budget: &Arc<MemoryBudget>) -> Self {
        let discovery_sampling = SamplingState::new(budget, SamplingPurpose::Discovery);
        // Start immediately, so that the first values written are sampled.
        discovery_sampling.pool.start_sampling(
            (TrainingLimits::new(budget.limit_bytes()).get_max_sample_bytes() / 2).min(MAX_POOL_BYTES),
        );
        Self {
            slots: [const { None }; DICTIONARY_SLOT_COUNT],
            classes: vec![ValueClass::new(None, budget)],
            discovery_sampling: Arc::new(discovery_sampling),
        }
    }

    pub fn classify_value(&self, raw_value: &[u8]) -> &ValueClass {
        if self.classes.len() == 1 {
            return self.get_default_class();
        }
        let sketch = NgramSketch::from_value(raw_value);
        let matching_classes = self
            .classes
            .iter()
            .filter_map(|class| Some((class, class.profile.as_ref()?.match_sketch(&sketch)?)));
        matching_classes
            .max_by_key(|(_, similarity)| *similarity)
            .map_or(self.get_default_class(), |(class, _)| class)
    }

    /// Returns the dictionary of `class`, falling back to that of the default class.
    pub fn select_dictionary<'a>(&'a self, class: &'a ValueClass) -> Option<&'a EncoderDictionary> {
        class.encoder_dictionary.as_deref().or(self.get_default_class().encoder_dictionary.as_deref())
    }

    /// Adds `raw_value` to the traffic statistics of `class` and submits it to the sample pools.
    pub fn record_value(&self, class: &ValueClass, key_hash: u64, raw_value: &[u8], stored_len: usize) {
        class.history.record_value(key_hash, raw_value, stored_len);
        if class.profile.is_none() {
            self.discovery_sampling.pool.sample_value(key_hash, raw_value);
        }
    }

    /// Returns true if the dictionary in `slot` is retired, or if `raw_len / frame_len` is so far below its usual
    /// ratio that the value probably belongs to another class.
    pub fn is_retired_or_poor_fit(&self, slot: u8, raw_len: usize, frame_len: usize) -> bool {
        let class = self
            .classes
            .iter()
            .find(|class| class.encoder_dictionary.as_ref().is_some_and(|encoder| encoder.slot() == slot));
        class.is_none_or(|class| {
            (raw_len as f64) < POOR_FIT_RATIO * class.history.sum_traffic().compute_ratio() * frame_len as f64
        })
    }

    pub fn get_decoding_tables(&self, slot: u8) -> Option<&DecodingTables> {
        self.slots[usize::from(slot)].as_ref().map(|dictionary| &dictionary.tables)
    }

    pub fn get_dictionary(&self, slot: u8) -> Option<&Arc<DecoderDictionary>> {
        self.slots[usize::from(slot)].as_ref()
    }

    pub fn iter_encoder_dictionaries(&self) -> impl Iterator<Item = &EncoderDictionary> {
        self.classes.iter().filter_map(|class| class.encoder_dictionary.as_deref())
    }

    pub fn iter_decoder_dictionaries(&self) -> impl Iterator<Item = &DecoderDictionary> {
        self.slots.iter().flatten().map(Arc::as_ref)
    }

    /// Returns the memory of all dictionaries and their tables.
    pub fn get_memory_bytes(&self) -> usize {
        self.iter_decoder_dictionaries()
            .map(DecoderDictionary::get_memory_bytes)
            .chain(self.iter_encoder_dictionaries().map(EncoderDictionary::get_memory_bytes))
            .sum()
    }

    pub(super) fn get_default_class(&self) -> &ValueClass {
        &self.classes[0]
    }

    pub(super) fn count_free_slots(&self) -> usize {
        DICTIONARY_SLOT_COUNT - self.iter_decoder_dictionaries().count()
    }

    /// Returns true if more than half of the memory quota or of the slots is in use.
    pub(super) fn is_half_full(&self, limits: TrainingLimits) -> bool {
        self.get_memory_bytes() > limits.get_max_dictionary_bytes() / 2
            || self.count_free_slots() < DICTIONARY_SLOT_COUNT / 2
    }

    /// Returns true if too little memory or too few slots remain to replace dictionaries.
    fn is_nearly_full(&self, limits: TrainingLimits) -> bool {
        self.get_memory_bytes() > limits.get_max_dictionary_bytes() / 4 * 3
            || self.count_free_slots() <= RESERVED_SLOT_COUNT
    }

    fn find_class_index(&self, class: &ValueClass) -> Option<usize> {
        self.classes.iter().position(|other| other.is_same_class(class))
    }

    fn retire_dictionary(&mut self, class_index: usize) {
        if let Some(encoder) = self.classes[class_index].encoder_dictionary.take() {
            encoder.dictionary.ref_count.merge_stripes();
            encoder.dictionary.ref_count.decrement_count();
        }
    }
}

pub struct DictionaryRegistry {
    pub(super) budget: Arc<MemoryBudget>,
    snapshot: ArcSwap<RegistrySnapshot>,
    /// Serializes snapshot updates. Never held while training or reclaiming memory.
    update_lock: Mutex<()>,
}

impl DictionaryRegistry {
    pub fn new(budget: Arc<MemoryBudget>) -> Self {
        Self {
            snapshot: ArcSwap::from_pointee(RegistrySnapshot::new(&budget)),
            budget,
            update_lock: Mutex::default(),
        }
    }

    pub fn load_snapshot(&self) -> Guard<Arc<RegistrySnapshot>> {
        self.snapshot.load()
    }

    /// Adds `reference_count` references to the dictionary in `slot`, to which the caller must already hold one.
    pub fn retain_dictionary(&self, slot: u8, reference_count: usize) {
        if let Some(dictionary) = self.load_snapshot().get_dictionary(slot) {
            dictionary.ref_count.add_references(reference_count);
        }
    }

    /// Releases `reference_count` references to the dictionary in `slot`, and frees the slot if they were the last.
    pub fn release_dictionary(&self, slot: u8, reference_count: usize) {
        if self.load_snapshot().slots[usize::from(slot)]
            .as_ref()
            .is_some_and(|dictionary| dictionary.ref_count.release_references(reference_count))
        {
            self.update_snapshot(|_| ());
        }
    }

    /// Returns a slot bitmask of the retired dictionaries whose memory justifies re-encoding their values.
    /// Legacy dictionaries are always included.
    pub fn find_collectable_dictionaries(&self) -> u64 {
        let snapshot = self.load_snapshot();
        let limits = TrainingLimits::new(self.budget.limit_bytes());
        let is_half_full = snapshot.is_half_full(limits);
        let is_nearly_full = snapshot.is_nearly_full(limits);
        let is_collectable = |dictionary: &DecoderDictionary| {
            if dictionary.is_legacy() {
                return true;
            }
            // Without a successor its values may be stored uncompressed, so require higher memory pressure.
            let has_memory_pressure = if dictionary.has_successor() { is_half_full } else { is_nearly_full };
            dictionary.estimate_dependent_bytes()
                <= if has_memory_pressure {
                    limits.get_max_reencoded_bytes()
                } else {
                    dictionary.get_memory_bytes()
                }
        };
        let collectable_slots = (0..).zip(&snapshot.slots).filter(|(slot, dictionary)| {
            dictionary.as_deref().is_some_and(is_collectable)
                && snapshot.iter_encoder_dictionaries().all(|encoder| encoder.slot() != *slot)
        });
        collectable_slots.map(|(slot, _)| 1 << slot).sum()
    }

    /// Assigns a slot to a decode-only `dictionary`, or reuses the slot of an identical one. The caller receives one
    /// reference. Returns `None` if only reserved slots are free.
    pub fn register_dictionary(
        &self,
        dictionary: &Arc<DecoderDictionary>,
    ) -> Option<(u8, Arc<DecoderDictionary>)> {
        self.update_snapshot(|snapshot| {
            let is_equal =
                |other: &DecoderDictionary| other.tables.dictionary() == dictionary.tables.dictionary();
            let try_retain_equal = |slot: &Option<Arc<_>>| {
                slot.as_deref()
                    .is_some_and(|existing| is_equal(existing) && existing.ref_count.increment_count())
            };
            let slot = snapshot.slots.iter().position(try_retain_equal).or_else(|| {
                snapshot
                    .slots
                    .iter()
                    .position(Option::is_none)
                    .filter(|_| snapshot.count_free_slots() > RESERVED_SLOT_COUNT)
            })?;
            Some((slot as u8, Arc::clone(snapshot.slots[slot].get_or_insert_with(|| Arc::clone(dictionary)))))
        })
    }

    /// Retires every dictionary and replaces every class, so that a training in progress cannot install its result.
    pub fn retire_all_dictionaries(&self) {
        self.update_snapshot(|snapshot| {
            for class_index in 0..snapshot.classes.len() {
                snapshot.retire_dictionary(class_index);
            }
            *snapshot =
                RegistrySnapshot { slots: snapshot.slots.clone(), ..RegistrySnapshot::new(&self.budget) };
        });
    }

    /// Adds a newly discovered `class`, unless `default_class`, whose samples it came from, has since been replaced.
    pub(super) fn add_class(&self, class: ValueClass, default_class: &ValueClass) {
        self.update_snapshot(|snapshot| {
            if snapshot.get_default_class().is_same_class(default_class) {
                snapshot.classes.push(class);
            }
        });
    }

    /// Retires the dictionary of `class` and removes the class, unless it is the default. Its values become unclassified.
    pub(super) fn remove_class(&self, class: &ValueClass) {
        self.update_snapshot(|snapshot| {
            let Some(class_index) = snapshot.find_class_index(class) else { return };
            snapshot.retire_dictionary(class_index);
            if class.profile.is_some() {
                snapshot.classes.remove(class_index);
            }
        });
    }

    /// Makes `candidate` the dictionary of `class`. Returns false if the class was removed or no slot is free.
    pub(super) fn install_dictionary(
        &self,
        class: &ValueClass,
        candidate: CandidateDictionary,
        profile: Option<NgramProfile>,
    ) -> bool {
        self.update_snapshot(|snapshot| {
            let free_slot = snapshot.slots.iter().position(Option::is_none);
            let Some((class_index, slot)) = snapshot.find_class_index(class).zip(free_slot) else {
                return false;
            };
            let encoder = EncoderDictionary::new(candidate, slot as u8, &self.budget);
            if let Some(replaced_encoder) = &snapshot.classes[class_index].encoder_dictionary {
                replaced_encoder.dictionary.mark_superseded();
            }
            snapshot.retire_dictionary(class_index);
            snapshot.slots[slot] = Some(Arc::clone(&encoder.dictionary));
            snapshot.classes[class_index].encoder_dictionary = Some(Arc::new(encoder));
            if let Some(profile) = profile {
                snapshot.classes[class_index].profile = Some(Arc::new(profile));
            }
            true
        })
    }

    /// Applies `update` to a copy of the snapshot, removes unreferenced dictionaries and publishes the copy.
    fn update_snapshot<T>(&self, update: impl FnOnce(&mut RegistrySnapshot) -> T) -> T {
        let _update_guard = self.update_lock.lock();
        let mut snapshot = RegistrySnapshot::clone(&self.load_snapshot());
        let result = update(&mut snapshot);
        for slot in &mut snapshot.slots {
            slot.take_if(|dictionary| dictionary.ref_count.is_zero());
        }
        self.snapshot.store(Arc::new(snapshot));
        result
    }
}
