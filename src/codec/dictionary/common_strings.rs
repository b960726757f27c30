//! Selects the content of a dictionary: only strings that occur, whole, under [`MIN_SUPPORT`] keys.
//!
//! A *gram* is [`GRAM_BYTES`] consecutive bytes, and a string's *support* is the number of keys with a sample that contains it.
//! Each gram with enough support is extended, a byte at a time, for as long as the whole string keeps that support.
//! No sample is copied or filtered: overlapping grams that are each common could reconstruct a unique value. For the
//! same reason the strings are ordered by support, and not by their position in any sample.

use std::cmp::Reverse;

use super::samples::TrainingSample;
use crate::memory::KIB;

/// The number of distinct values that must contain a string before a dictionary may.
const MIN_SUPPORT: usize = 5;

/// Shorter strings of digits would reach [`MIN_SUPPORT`] by chance.
const GRAM_BYTES: usize = 8;
/// More occurrences of a gram cost time, and hardly change its extension.
const MAX_OCCURRENCES: usize = 32;
/// An extension ends after this many consecutive grams that the dictionary already has.
const MAX_REPEATED_GRAMS: usize = 256;
const BUCKET_BITS: u32 = 16;
/// The cursor value of a bucket that is not indexed.
const SKIPPED_BUCKET: u32 = u32::MAX;
const GRAM_SET_BITS: u32 = 20;

/// The position of a gram.
#[derive(Clone, Copy, Default)]
struct GramOccurrence {
    sample_index: u16,
    offset: u16,
}

/// Returns how many grams to index. The subset is chosen by hash, and loses little: any one gram finds its string.
fn get_index_capacity(sample_bytes: usize) -> usize {
    sample_bytes.min(96 * KIB).max(sample_bytes / 4)
}

/// Returns an upper bound on the bytes that [`select_common_strings`] allocates, excluding its result.
pub fn estimate_selection_bytes(sample_bytes: usize) -> usize {
    let gram_count = get_index_capacity(sample_bytes);
    let index_bytes =
        gram_count * size_of::<GramOccurrence>() + gram_count / MIN_SUPPORT * size_of::<OccurrenceGroup>();
    index_bytes + (size_of::<u32>() << BUCKET_BITS) + (1 << GRAM_SET_BITS) / 8
}

/// Returns at most `max_len` bytes of common strings. Those with the most support come last, where the offsets of
/// matches are shortest. The `samples` of each key must be adjacent.
pub fn select_common_strings(samples: &[TrainingSample], max_len: usize) -> Vec<u8> {
    let gram_index = GramIndex::from_samples(samples);
    let mut selected_grams = GramSet::new();
    let mut content = Vec::with_capacity(max_len);
    for group in &gram_index.groups {
        if content.len() == max_len {
            break;
        }
        let occurrences = &gram_index.occurrences[group.start_index as usize..][..group.support.into()];
        if !selected_grams.contains(read_gram(samples, occurrences[0])) {
            let string = extend_gram(samples, occurrences, &selected_grams);
            string.array_windows().for_each(|gram| selected_grams.insert(u64::from_le_bytes(*gram)));
            content.extend(string.iter().rev().take(max_len - content.len()));
        }
    }
    content.reverse();
    content
}

/// Concatenates `samples`, up to `max_bytes`, for counting symbols. Bytes that occur under too few keys are left
/// out, so that the entropy tables do not reveal the alphabet of one value. Returns the bytes and each sample's length.
pub fn join_common_bytes(samples: &[TrainingSample], max_bytes: usize) -> (Vec<u8>, Vec<usize>) {
    let mut total_len = 0;
    let is_within_limit = |sample: &&TrainingSample| {
        total_len += sample.excerpt.len();
        total_len <= max_bytes
    };
    let samples = &samples[..samples.iter().take_while(is_within_limit).count()];
    let mut support_counts = [0; 256];
    let mut last_key_hashes = [None; 256];
    for sample in samples {
        for byte in sample.excerpt.iter().map(|&byte| usize::from(byte)) {
            support_counts[byte] +=
                usize::from(last_key_hashes[byte].replace(sample.key_hash) != Some(sample.key_hash));
        }
    }
    let mut joined_samples = Vec::with_capacity(total_len.min(max_bytes));
    let append_sample = |sample: &TrainingSample| {
        let start_offset = joined_samples.len();
        joined_samples
            .extend(sample.excerpt.iter().filter(|&&byte| support_counts[usize::from(byte)] >= MIN_SUPPORT));
        joined_samples.len() - start_offset
    };
    let sample_lengths = samples.iter().map(append_sample).collect();
    (joined_samples, sample_lengths)
}

fn read_gram(samples: &[TrainingSample], occurrence: GramOccurrence) -> u64 {
    read_gram_at(samples[usize::from(occurrence.sample_index)].excerpt, occurrence.offset.into())
}

fn read_gram_at(sample: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(*sample[offset..].first_chunk().expect("offset leaves GRAM_BYTES in the sample"))
}

fn hash_gram(gram: u64, bit_count: u32) -> usize {
    (gram.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - bit_count)) as usize
}

/// Calls `visit` with each gram of `samples`. Skips repeats within a run of one byte, and offsets that a
/// [`GramOccurrence`] cannot address. Neither increases a gram's support.
fn visit_grams(samples: &[TrainingSample], mut visit: impl FnMut(u64, GramOccurrence)) {
    for (sample_index, sample) in (0..u16::MAX).zip(samples) {
        let mut previous_gram = None;
        for (offset, gram) in (0..u16::MAX).zip(sample.excerpt.array_windows()) {
            let gram = u64::from_le_bytes(*gram);
            if previous_gram.replace(gram) != Some(gram) {
                visit(gram, GramOccurrence { sample_index, offset });
            }
        }
    }
}

/// The occurrences of one gram, one for each key that contains it.
struct OccurrenceGroup {
    /// An index into [`GramIndex::occurrences`].
    start_index: u32,
    support: u16,
}

/// The grams with enough support.
struct GramIndex {
    occurrences: Vec<GramOccurrence>,
    /// In descending order of support.
    groups: Vec<OccurrenceGroup>,
}

impl GramIndex {
    fn from_samples(samples: &[TrainingSample]) -> Self {
        // A counting sort by hash leaves only short runs to sort by comparison.
        let mut bucket_cursors = vec![0_u32; 1 << BUCKET_BITS];
        visit_grams(samples, |gram, _| bucket_cursors[hash_gram(gram, BUCKET_BITS)] += 1);
        let capacity = get_index_capacity(samples.iter().map(|sample| sample.excerpt.len()).sum());
        let mut gram_count = 0;
        for cursor in &mut bucket_cursors {
            let bucket_len = std::mem::replace(cursor, SKIPPED_BUCKET);
            if (gram_count + bucket_len) as usize <= capacity {
                *cursor = gram_count;
                gram_count += bucket_len;
            }
        }
        let mut occurrences = vec![GramOccurrence::default(); gram_count as usize];
        visit_grams(samples, |gram, occurrence| {
            let cursor = &mut bucket_cursors[hash_gram(gram, BUCKET_BITS)];
            if *cursor != SKIPPED_BUCKET {
                occurrences[*cursor as usize] = occurrence;
                *cursor += 1;
            }
        });

        let mut groups = Vec::with_capacity(occurrences.len() / MIN_SUPPORT);
        let mut start_index = 0;
        for bucket_end in bucket_cursors.into_iter().filter(|&cursor| cursor != SKIPPED_BUCKET) {
            let bucket = &mut occurrences[start_index as usize..bucket_end as usize];
            if bucket.len() >= MIN_SUPPORT {
                bucket.sort_unstable_by_key(|&occurrence| {
                    (read_gram(samples, occurrence), occurrence.sample_index, occurrence.offset)
                });
                for run in bucket.chunk_by_mut(|&a, &b| read_gram(samples, a) == read_gram(samples, b)) {
                    let support = deduplicate_keys(samples, run);
                    if support >= MIN_SUPPORT {
                        groups.push(OccurrenceGroup { start_index, support: support as u16 });
                    }
                    start_index += run.len() as u32;
                }
            }
            start_index = bucket_end;
        }
        groups.sort_unstable_by_key(|group| (Reverse(group.support), group.start_index));
        Self { occurrences, groups }
    }
}

/// Moves the first occurrence under each key to the front of `run`, which is sorted by sample. Returns their count.
fn deduplicate_keys(samples: &[TrainingSample], run: &mut [GramOccurrence]) -> usize {
    let get_key_hash = |occurrence: GramOccurrence| samples[usize::from(occurrence.sample_index)].key_hash;
    let mut key_count = 1;
    for index in 1..run.len() {
        if get_key_hash(run[index]) != get_key_hash(run[key_count - 1]) {
            run[key_count] = run[index];
            key_count += 1;
        }
    }
    key_count
}

/// A set of grams with false positives, which cost only compression.
struct GramSet(Vec<u8>);

impl GramSet {
    fn new() -> Self {
        Self(vec![0; (1 << GRAM_SET_BITS) / 8])
    }

    fn contains(&self, gram: u64) -> bool {
        let hash = hash_gram(gram, GRAM_SET_BITS);
        self.0[hash / 8] & (1 << (hash % 8)) != 0
    }

    fn insert(&mut self, gram: u64) {
        let hash = hash_gram(gram, GRAM_SET_BITS);
        self.0[hash / 8] |= 1 << (hash % 8);
    }
}

/// One end of a string that is being extended.
struct ExtensionCursor {
    /// 1 to extend forward, or -1 to extend backward.
    step: isize,
    /// The offset of the next byte, relative to the initial gram.
    next_offset: isize,
    repeated_gram_count: usize,
    is_closed: bool,
}

impl ExtensionCursor {
    fn new(step: isize, next_offset: isize) -> Self {
        Self { step, next_offset, repeated_gram_count: 0, is_closed: false }
    }

    fn read_next_byte(&self, (sample, offset): (&[u8], usize)) -> Option<u8> {
        sample.get(offset.checked_add_signed(self.next_offset)?).copied()
    }

    /// Returns the support of the most common next byte in `matches`, and that byte. Sets `is_closed` and returns
    /// `None` if the support is below [`MIN_SUPPORT`].
    fn find_best_byte(&mut self, matches: &[(&[u8], usize)]) -> Option<(u8, u8)> {
        if self.is_closed {
            return None;
        }
        let mut support_counts = [0_u8; 256];
        let mut best_candidate = (0, 0);
        for byte in matches.iter().filter_map(|&occurrence| self.read_next_byte(occurrence)) {
            support_counts[usize::from(byte)] += 1;
            best_candidate = best_candidate.max((support_counts[usize::from(byte)], byte));
        }
        self.is_closed = usize::from(best_candidate.0) < MIN_SUPPORT;
        (!self.is_closed).then_some(best_candidate)
    }
}

/// Extends the gram at `occurrences` in both directions, each time by the byte that keeps the most support.
fn extend_gram<'a>(
    samples: &[TrainingSample<'a>],
    occurrences: &[GramOccurrence],
    selected_grams: &GramSet,
) -> &'a [u8] {
    // Each is a sample of a different key that contains the whole string, with the offset of the initial gram in it.
    let mut matches: Vec<(&[u8], usize)> = (occurrences.iter().take(MAX_OCCURRENCES))
        .map(|occurrence| {
            (samples[usize::from(occurrence.sample_index)].excerpt, usize::from(occurrence.offset))
        })
        .collect();
    let mut front_cursor = ExtensionCursor::new(-1, -1);
    let mut back_cursor = ExtensionCursor::new(1, GRAM_BYTES as isize);
    loop {
        let candidates = [&mut front_cursor, &mut back_cursor]
            .map(|cursor| Some((cursor.find_best_byte(&matches)?, cursor)));
        let Some(((_, byte), cursor)) =
            candidates.into_iter().flatten().max_by_key(|((support, _), _)| *support)
        else {
            break;
        };
        matches.retain(|&occurrence| cursor.read_next_byte(occurrence) == Some(byte));
        let (sample, offset) = matches[0];
        let byte_offset = offset.strict_add_signed(cursor.next_offset);
        let gram_offset = if cursor.step < 0 { byte_offset } else { byte_offset + 1 - GRAM_BYTES };
        let is_repeated = selected_grams.contains(read_gram_at(sample, gram_offset));
        cursor.repeated_gram_count = if is_repeated { cursor.repeated_gram_count + 1 } else { 0 };
        cursor.is_closed = cursor.repeated_gram_count >= MAX_REPEATED_GRAMS;
        cursor.next_offset += cursor.step;
    }
    let (sample, offset) = matches[0];
    &sample[offset.strict_add_signed(front_cursor.next_offset + 1)
        ..offset.strict_add_signed(back_cursor.next_offset)]
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Returns a sample of each of `values`, under a key of its own.
    fn borrow_samples(values: &[impl AsRef<[u8]>]) -> Vec<TrainingSample<'_>> {
        (0..)
            .zip(values)
            .map(|(key_hash, value)| TrainingSample { excerpt: value.as_ref(), key_hash })
            .collect()
    }

    fn contains_string(haystack: &[u8], needle: &[u8]) -> bool {
        memchr::memmem::find(haystack, needle).is_some()
    }

    fn generate_text(rng: &mut Rng, alphabet: &[u8], len: usize) -> Vec<u8> {
        (0..len).map(|_| alphabet[rng.usize(..alphabet.len())]).collect()
    }

    #[test]
    fn string_needs_five_samples_regardless_of_repeats() {
        let secret = b"correct-horse-battery-staple";
        for sample_count in 1..=6 {
            let values: Vec<_> =
                (0..sample_count).map(|index| [&[index], &secret[..]].concat().repeat(9)).collect();
            let expected: &[u8] = if sample_count >= 5 { secret } else { b"" };
            assert_eq!(select_common_strings(&borrow_samples(&values), KIB), expected);
        }
    }

    #[test]
    fn samples_of_one_key_count_once() {
        let secret = b"correct-horse-battery-staple";
        let values: Vec<_> = (0..20).map(|index| [&[index], &secret[..]].concat()).collect();
        for (samples_per_key, expected) in [(4, &secret[..]), (5, b"")] {
            let mut samples = borrow_samples(&values);
            samples.iter_mut().for_each(|sample| sample.key_hash /= samples_per_key);
            assert_eq!(select_common_strings(&samples, KIB), expected);
            assert_eq!(join_common_bytes(&samples, KIB).0, expected.repeat(values.len()));
        }
    }

    #[test]
    fn every_extension_occurs_whole_in_five_samples() {
        let mut rng = Rng::with_seed(1);
        for alphabet in [&b"01"[..], b"ACGT", b"0123456789", b"0123456789abcdef"] {
            let values: Vec<_> = (0..200)
                .map(|_| {
                    [br#"{"api_token":""#, &generate_text(&mut rng, alphabet, 64)[..], br#"","role":"user"}"#]
                        .concat()
                })
                .collect();
            let samples = borrow_samples(&values);
            let gram_index = GramIndex::from_samples(&samples);
            assert!(!gram_index.groups.is_empty());
            for group in &gram_index.groups {
                let occurrences =
                    &gram_index.occurrences[group.start_index as usize..][..group.support.into()];
                let string = extend_gram(&samples, occurrences, &GramSet::new());
                assert!(values.iter().filter(|value| contains_string(value, string)).count() >= 5);
            }
            // Under the smallest alphabets every gram of a token is common, yet the token must not be reconstructed.
            let content = select_common_strings(&samples, 64 * KIB);
            assert!(contains_string(&content, br#"{"api_token":""#));
            assert!(values.iter().all(|value| !contains_string(&content, &value[14..14 + 32])));
        }
    }

    #[test]
    fn index_and_content_sizes_are_bounded() {
        let mut rng = Rng::with_seed(2);
        let common_text = generate_text(&mut rng, b"abcdefghijklmnopqrstuvwxyz", 70 * KIB);
        let values = [&common_text[..]; 7];
        let samples = borrow_samples(&values);
        assert!(GramIndex::from_samples(&samples).occurrences.len() <= 7 * common_text.len() / 4);
        assert_eq!(select_common_strings(&samples, 1000).len(), 1000);
        assert_eq!(select_common_strings(&borrow_samples(&[b"short"; 9]), 1000), b"");
    }

    #[test]
    fn join_common_bytes_excludes_rare_bytes() {
        let samples: [&[u8]; 6] = [b"aXXXXXX", b"ab", b"ab", b"ab", b"ab", b"ab"];
        assert_eq!(join_common_bytes(&borrow_samples(&samples), 15), (b"aaaaa".to_vec(), vec![1; 5]));
    }
}
