//! Cheap heuristics that skip compression attempts on incompressible values.

use std::num::Wrapping;

/// Shorter values cannot save more than the frame overhead.
pub const MIN_RAW_BYTES: usize = 20;

/// The size of each window that [`has_high_entropy`] samples.
const SAMPLE_WINDOW_BYTES: usize = 48;

/// Returns true if `raw` appears random, as compressed and encrypted data does.
pub fn has_high_entropy(raw: &[u8]) -> bool {
    if raw.len() < 8 * SAMPLE_WINDOW_BYTES {
        return is_window_random(&raw[raw.len().saturating_sub(SAMPLE_WINDOW_BYTES) / 2..]);
    }
    // These offsets skip the header and the trailer of a compressed file.
    (1..=4).all(|window_index| is_window_random(&raw[raw.len() / 5 * window_index..]))
}

/// Tests the first window of `bytes`. Text has few non-ASCII bytes or repeats them, and binary formats repeat bytes too.
fn is_window_random(bytes: &[u8]) -> bool {
    let window = &bytes[..bytes.len().min(SAMPLE_WINDOW_BYTES)];
    let non_ascii_count: u8 = window.iter().map(|byte| byte >> 7).sum();
    if usize::from(non_ascii_count) < window.len() / 5 {
        return false;
    }
    let mut seen_byte_flags = [0_u8; 256];
    for &byte in window {
        seen_byte_flags[usize::from(byte)] = 1;
    }
    // In a window of random bytes, at most about 1/12 are repeats on average.
    let repeat_count = window.len() - usize::from(seen_byte_flags.iter().sum::<u8>());
    repeat_count <= window.len() / 5
}

/// Suspends compression attempts after consecutive failures, except for a periodic probe.
#[derive(Debug)]
pub struct FailureBackoff {
    remaining_failure_count: u8,
    skip_count: Wrapping<u8>,
}

impl FailureBackoff {
    const MAX_FAILURES: u8 = 32;
    const SKIPS_PER_PROBE: u8 = 128;

    pub fn new() -> Self {
        Self { remaining_failure_count: Self::MAX_FAILURES, skip_count: Wrapping(0) }
    }

    pub fn is_exhausted(&self) -> bool {
        self.remaining_failure_count == 0
    }

    pub fn allows_attempt(&mut self) -> bool {
        self.skip_count += 1;
        !self.is_exhausted() || self.skip_count.0.is_multiple_of(Self::SKIPS_PER_PROBE)
    }

    pub fn record_attempt(&mut self, is_compressed: bool) {
        self.remaining_failure_count =
            if is_compressed { Self::MAX_FAILURES } else { self.remaining_failure_count.saturating_sub(1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::tests::generators::{VALUE_GENERATORS, generate_random_bytes};

    #[test]
    fn random_bytes_have_high_entropy_at_any_length() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in [MIN_RAW_BYTES, 30, 48, 90, 383, 384, 5000] {
            let detected_count =
                (0..1000).filter(|_| has_high_entropy(&generate_random_bytes(&mut rng, len))).count();
            assert!(detected_count >= 980, "{detected_count} in 1000 at {len} bytes");
        }
    }

    #[test]
    fn text_and_serialized_objects_have_low_entropy() {
        let mut rng = fastrand::Rng::with_seed(2);
        for generator in VALUE_GENERATORS {
            assert!((0..200).all(|_| !has_high_entropy(&generator(&mut rng))));
        }
        assert!(!has_high_entropy("Съешь же ещё этих мягких французских булок".as_bytes()));
        assert!(!has_high_entropy(&[generate_random_bytes(&mut rng, 3000), vec![b'a'; 1000]].concat()));
    }

    #[test]
    fn backoff_starts_after_max_failures_and_resets_on_success() {
        let mut backoff = FailureBackoff::new();
        (0..FailureBackoff::MAX_FAILURES).for_each(|_| backoff.record_attempt(false));
        assert_eq!((0..256).filter(|_| backoff.allows_attempt()).count(), 2);
        backoff.record_attempt(true);
        assert!((0..256).all(|_| backoff.allows_attempt()));
    }
}
