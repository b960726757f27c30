//! Classifies values by the n-grams in their prefix, which typically contains field names, tags or class names.

/// The length of the prefix that classification reads.
const PREFIX_BYTES: usize = 256;
const NGRAM_BYTES: usize = 4;
const BUCKET_BITS: u32 = 12;
const BUCKET_COUNT: usize = 1 << BUCKET_BITS;
const PROBE_COUNT: usize = 32;

/// The similarity of a value to a profile, from 0 to 255: the mean, over the value's probes, of the fraction of
/// cluster members that contain the same n-gram.
pub type SimilarityScore = u32;

/// Unrelated values score about half of this, because of hash collisions and common punctuation.
const MIN_SIMILARITY: SimilarityScore = 64;
/// How many samples are tried as the seed of a cluster.
const SEED_COUNT: usize = 6;
/// More samples would only cost memory and time.
const MAX_CLUSTERED_SAMPLES: usize = 4096;

fn hash_ngram(gram: &[u8; NGRAM_BYTES]) -> u16 {
    (u32::from_le_bytes(*gram).wrapping_mul(0x9e37_79b1) >> (32 - BUCKET_BITS)) as u16
}

fn get_prefix(value: &[u8]) -> &[u8] {
    &value[..value.len().min(PREFIX_BYTES)]
}

/// The hashes of [`PROBE_COUNT`] n-grams, evenly spaced over the prefix of a value.
pub struct NgramSketch([u16; PROBE_COUNT]);

impl NgramSketch {
    pub fn from_value(value: &[u8]) -> Self {
        let prefix = get_prefix(value);
        let last_offset = prefix.len().saturating_sub(NGRAM_BYTES);
        Self(std::array::from_fn(|probe_index| {
            prefix[probe_index * last_offset / PROBE_COUNT..].first_chunk().map_or(0, hash_ngram)
        }))
    }
}

/// The frequency of each n-gram among the members of a class. It covers every offset of the prefix, so a sketch
/// matches even if variable-length fields have shifted its n-grams.
pub struct NgramProfile {
    frequencies: [u8; BUCKET_COUNT],
    min_similarity: SimilarityScore,
}

impl NgramProfile {
    fn from_members(members: &[&[u8]]) -> Self {
        // More members would only cost time.
        let members = &members[..members.len().min(usize::from(u8::MAX))];
        let mut member_counts = [0_u8; BUCKET_COUNT];
        let mut last_member_indexes = [u8::MAX; BUCKET_COUNT];
        for (member_index, member) in members.iter().enumerate() {
            for bucket_index in get_prefix(member).array_windows().map(|gram| usize::from(hash_ngram(gram))) {
                member_counts[bucket_index] +=
                    u8::from(last_member_indexes[bucket_index] != member_index as u8);
                last_member_indexes[bucket_index] = member_index as u8;
            }
        }
        let member_count = members.len().max(1) as u32;
        let mut profile = Self {
            frequencies: member_counts.map(|count| (u32::from(count) * 255 / member_count) as u8),
            min_similarity: 0,
        };
        let total_similarity: SimilarityScore =
            members.iter().map(|member| profile.compute_similarity(&NgramSketch::from_value(member))).sum();
        profile.min_similarity = (total_similarity / member_count * 5 / 8).max(MIN_SIMILARITY);
        profile
    }

    /// Returns the profile of the largest cluster in `samples`, or `None` if it has fewer than `min_member_count`.
    /// `samples` must be in random order.
    pub fn from_largest_cluster(samples: &[&[u8]], min_member_count: usize) -> Option<Self> {
        let samples = &samples[..samples.len().min(MAX_CLUSTERED_SAMPLES)];
        let sketches: Vec<_> = samples.iter().map(|sample| NgramSketch::from_value(sample)).collect();
        let find_members = |profile: &Self| -> Vec<&[u8]> {
            let matching_samples =
                samples.iter().zip(&sketches).filter(|(_, sketch)| profile.match_sketch(sketch).is_some());
            matching_samples.map(|(sample, _)| *sample).collect()
        };
        // A seed matches itself fully but shares only its constant parts with its class, so use a fixed threshold.
        let find_seed_neighbors = |seed: &&[u8]| {
            find_members(&Self { min_similarity: MIN_SIMILARITY * 11 / 8, ..Self::from_members(&[seed]) })
        };
        let seed_cluster = samples.iter().take(SEED_COUNT).map(find_seed_neighbors).max_by_key(Vec::len)?;
        let cluster = find_members(&Self::from_members(&seed_cluster));
        let profile = Self::from_members(&cluster);
        (find_members(&profile).len() >= min_member_count).then_some(profile)
    }

    /// Returns the similarity score of `sketch` if it reaches the membership threshold.
    pub fn match_sketch(&self, sketch: &NgramSketch) -> Option<SimilarityScore> {
        Some(self.compute_similarity(sketch)).filter(|similarity| *similarity >= self.min_similarity)
    }

    pub fn matches_value(&self, value: &[u8]) -> bool {
        self.match_sketch(&NgramSketch::from_value(value)).is_some()
    }

    fn compute_similarity(&self, sketch: &NgramSketch) -> SimilarityScore {
        let frequencies = sketch.0.iter().map(|&bucket_index| {
            SimilarityScore::from(self.frequencies[usize::from(bucket_index) % BUCKET_COUNT])
        });
        frequencies.sum::<SimilarityScore>() / PROBE_COUNT as SimilarityScore
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::tests::generators::{VALUE_GENERATORS, generate_token};

    #[test]
    fn cluster_matches_exactly_one_generator() {
        let mut rng = fastrand::Rng::with_seed(1);
        let values: Vec<_> =
            VALUE_GENERATORS.iter().cycle().take(200).map(|generator| generator(&mut rng)).collect();
        let mut samples: Vec<&[u8]> = values.iter().map(Vec::as_slice).collect();
        for _ in VALUE_GENERATORS {
            let profile = NgramProfile::from_largest_cluster(&samples, 12).unwrap();
            let mut match_counts = VALUE_GENERATORS
                .map(|generator| (0..100).filter(|_| profile.matches_value(&generator(&mut rng))).count());
            match_counts.sort_unstable();
            std::assert_matches!(match_counts, [.., 0..=2, 97..=100]);
            samples.retain(|sample| !profile.matches_value(sample));
        }
    }

    #[test]
    fn unrelated_values_form_no_cluster() {
        let mut rng = fastrand::Rng::with_seed(2);
        let values: Vec<_> = (0..256).map(|_| generate_token(&mut rng)).collect();
        assert!(
            NgramProfile::from_largest_cluster(&values.iter().map(Vec::as_slice).collect::<Vec<_>>(), 12)
                .is_none()
        );
    }
}
