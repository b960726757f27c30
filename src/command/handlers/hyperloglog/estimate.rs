//! The hash function and the estimator. Both must give exactly Redis's results, because values are copied between
//! the two servers.

use super::value::{INDEX_BITS, REGISTER_COUNT};

/// The number of registers that have each rank.
pub type RankHistogram = [u32; 64];

/// The rank of a hash whose bits above the index are all zero.
const MAX_RANK: usize = (u64::BITS - INDEX_BITS) as usize + 1;

/// Returns the register index and the rank of `element`.
#[inline]
pub fn hash_element(element: &[u8]) -> (usize, u8) {
    let hash = compute_murmur_hash_64a(element);
    let rank = (hash >> INDEX_BITS | 1 << (MAX_RANK - 1)).trailing_zeros() + 1;
    (hash as usize % REGISTER_COUNT, rank as u8)
}

#[inline]
fn compute_murmur_hash_64a(bytes: &[u8]) -> u64 {
    const SEED: u64 = 0xadc8_3b19;
    let multiply = |word: u64| word.wrapping_mul(0xc6a4_a793_5bd1_e995);
    let fold_high_bits = |word: u64| word ^ word >> 47;
    let (words, tail) = bytes.as_chunks();
    let mut hash = words.iter().fold(SEED ^ multiply(bytes.len() as u64), |hash, word| {
        multiply(hash ^ multiply(fold_high_bits(multiply(u64::from_le_bytes(*word)))))
    });
    if !tail.is_empty() {
        hash = multiply(hash ^ tail.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte)));
    }
    fold_high_bits(multiply(fold_high_bits(hash)))
}

/// Returns Otmar Ertl's improved raw estimate, whose functions sigma and tau correct for the registers with the
/// minimum and the maximum rank.
pub fn estimate_count(histogram: &RankHistogram) -> i64 {
    /// 1 / (2 ln 2).
    const ALPHA: f64 = std::f64::consts::LOG2_E / 2.0;
    const TOTAL: f64 = REGISTER_COUNT as f64;
    let get_fraction = |rank: usize| f64::from(histogram[rank]) / TOTAL;
    let saturated_term = TOTAL * compute_tau(1.0 - get_fraction(MAX_RANK));
    let harmonic_sum = histogram[1..MAX_RANK]
        .iter()
        .rfold(saturated_term, |sum, &register_count| (sum + f64::from(register_count)) * 0.5);
    (ALPHA * TOTAL * TOTAL / (harmonic_sum + TOTAL * compute_sigma(get_fraction(0)))).round() as i64
}

/// Returns x + Σ x^(2^k) · 2^(k-1) for k ≥ 1, where x is `fraction`.
fn compute_sigma(fraction: f64) -> f64 {
    if fraction == 1.0 {
        return f64::INFINITY;
    }
    let mut power = fraction;
    let mut weight = 0.5;
    sum_until_converged(fraction, || {
        power *= power;
        weight *= 2.0;
        power * weight
    })
}

/// Returns (1 - x - Σ (1 - x^(2^-k))² · 2^-k) / 3 for k ≥ 1, where x is `fraction`.
fn compute_tau(fraction: f64) -> f64 {
    if fraction == 0.0 {
        return 0.0;
    }
    let mut root = fraction;
    let mut weight = 1.0;
    sum_until_converged(1.0 - fraction, || {
        root = root.sqrt();
        weight *= 0.5;
        -(1.0 - root) * (1.0 - root) * weight
    }) / 3.0
}

fn sum_until_converged(mut sum: f64, mut next_term: impl FnMut() -> f64) -> f64 {
    loop {
        let next_sum = sum + next_term();
        if next_sum == sum {
            return sum;
        }
        sum = next_sum;
    }
}
