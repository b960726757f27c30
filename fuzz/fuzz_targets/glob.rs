//! The glob matcher never panics, a leading `*` accepts any prefix, and an escaped pattern matches only itself.
#![no_main]

use larder::internal::{matches_pattern, matches_pattern_ignore_case};

libfuzzer_sys::fuzz_target!(|input: (&[u8], &[u8])| {
    let (pattern, text) = input;
    matches_pattern_ignore_case(pattern, text);
    if matches_pattern(pattern, text) {
        assert!(matches_pattern(&[b"*", pattern].concat(), &[b"before", text].concat()));
    }
    let escaped: Vec<u8> = text.iter().flat_map(|&byte| [b'\\', byte]).collect();
    assert!(matches_pattern(&escaped, text));
    assert_eq!(matches_pattern(&escaped, pattern), pattern == text);
});
