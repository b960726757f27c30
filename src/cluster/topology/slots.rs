//! Hash slots, and sets of them.

use serde::{Deserialize, Serialize};

pub const SLOT_COUNT: u16 = 16_384;

#[inline]
pub fn compute_key_slot(key: &[u8]) -> u16 {
    redis_protocol::redis_keyslot(key)
}

/// Serialized as a list of inclusive ranges.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u16, u16)>", into = "Vec<(u16, u16)>")]
pub struct SlotSet(Box<[u64; SLOT_COUNT as usize / 64]>);

impl SlotSet {
    pub fn all() -> Self {
        Self(Box::new([u64::MAX; _]))
    }

    #[inline]
    pub fn contains(&self, slot: u16) -> bool {
        self.0[usize::from(slot / 64)] >> (slot % 64) & 1 == 1
    }

    pub fn count_slots(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> {
        let words = (0..SLOT_COUNT).step_by(64).zip(self.0.iter()).filter(|(_, word)| **word != 0);
        words.flat_map(|(first_slot, _)| first_slot..first_slot + 64).filter(|&slot| self.contains(slot))
    }

    pub fn add(&mut self, other: &Self) {
        for (word, other_word) in self.0.iter_mut().zip(other.0.iter()) {
            *word |= other_word;
        }
    }

    pub fn remove(&mut self, other: &Self) {
        for (word, other_word) in self.0.iter_mut().zip(other.0.iter()) {
            *word &= !other_word;
        }
    }
}

impl Default for SlotSet {
    fn default() -> Self {
        Self(Box::new([0; _]))
    }
}

impl FromIterator<u16> for SlotSet {
    fn from_iter<I: IntoIterator<Item = u16>>(slots: I) -> Self {
        let mut slot_set = Self::default();
        for slot in slots.into_iter().filter(|&slot| slot < SLOT_COUNT) {
            slot_set.0[usize::from(slot / 64)] |= 1 << (slot % 64);
        }
        slot_set
    }
}

impl From<Vec<(u16, u16)>> for SlotSet {
    fn from(ranges: Vec<(u16, u16)>) -> Self {
        ranges.into_iter().flat_map(|(first_slot, last_slot)| first_slot..=last_slot).collect()
    }
}

impl From<SlotSet> for Vec<(u16, u16)> {
    fn from(slot_set: SlotSet) -> Self {
        let slots: Vec<u16> = slot_set.iter().collect();
        slots.chunk_by(|a, b| a + 1 == *b).map(|range| (range[0], range[range.len() - 1])).collect()
    }
}
