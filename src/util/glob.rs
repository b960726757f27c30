//! Redis's glob patterns over bytes: `*`, `?`, `[a-z]`, `[^a]` and `\` escapes.
//!
//! Backtracking returns only to the last `*`, so a match takes O(pattern length * text length) time.

pub fn matches_pattern(pattern: &[u8], text: &[u8]) -> bool {
    matches_with_case_folding(pattern, text, |byte| byte)
}

pub fn matches_pattern_ignore_case(pattern: &[u8], text: &[u8]) -> bool {
    matches_with_case_folding(pattern, text, |byte| byte.to_ascii_lowercase())
}

fn matches_with_case_folding(
    mut pattern: &[u8],
    mut text: &[u8],
    fold_case: impl Fn(u8) -> u8 + Copy,
) -> bool {
    // The pattern after the last `*`, and the text at which it was last tried.
    let mut backtrack_point: Option<(&[u8], &[u8])> = None;
    loop {
        match (pattern, text) {
            ([b'*'], _) | ([], []) => return true,
            ([b'*', rest @ ..], _) => (pattern, backtrack_point) = (rest, Some((rest, text))),
            (_, []) => return false,
            (_, [byte, remaining_text @ ..]) => {
                match (match_first_token(pattern, fold_case(*byte), fold_case), backtrack_point) {
                    (Some(rest), _) => (pattern, text) = (rest, remaining_text),
                    (None, Some((rest, [_, remaining_text @ ..]))) => {
                        (pattern, text, backtrack_point) =
                            (rest, remaining_text, Some((rest, remaining_text)))
                    }
                    (None, _) => return false,
                }
            }
        }
    }
}

/// Returns the rest of `pattern` if its first token matches `byte`.
fn match_first_token(pattern: &[u8], byte: u8, fold_case: impl Fn(u8) -> u8) -> Option<&[u8]> {
    let (is_match, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (is_member, rest) = match_character_class(class, byte, fold_case);
            (!is_member, rest)
        }
        [b'[', class @ ..] => match_character_class(class, byte, fold_case),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (fold_case(*literal) == byte, rest),
    };
    is_match.then_some(rest)
}

/// Returns whether `class` contains `byte`, and the pattern after the class. An unclosed class extends to the end.
fn match_character_class(mut class: &[u8], byte: u8, fold_case: impl Fn(u8) -> u8) -> (bool, &[u8]) {
    let mut is_member = false;
    loop {
        let (range_start, range_end, rest) = match class {
            [] => return (is_member, class),
            [b']', rest @ ..] => return (is_member, rest),
            [b'\\', literal, rest @ ..] => (literal, literal, rest),
            [range_start, b'-', range_end, rest @ ..] => (range_start, range_end, rest),
            [literal, rest @ ..] => (literal, literal, rest),
        };
        is_member |=
            (fold_case(*range_start.min(range_end))..=fold_case(*range_start.max(range_end))).contains(&byte);
        class = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_and_escapes_follow_redis() {
        let cases = [
            ("b[^i*]n", "bun", true),
            ("b[^i*]n", "b*n", false),
            ("b[!i]n", "bin", true),
            ("b[k-g]n", "bin", true),
            (r"b\*n", "b*n", true),
            (r"b\*n", "bin", false),
            (r"[\]]", "]", true),
            ("a[bc", "ab", true),
            (r"a\", r"a\", true),
            ("B?N", "bin", false),
        ];
        for (pattern, text, expected) in cases {
            assert_eq!(matches_pattern(pattern.as_bytes(), text.as_bytes()), expected, "{pattern} on {text}");
        }
        assert!(matches_pattern_ignore_case(b"B?[M-O]", b"bin"));
    }

    #[test]
    fn stars_agree_with_exhaustive_search() {
        fn match_by_backtracking(pattern: &[u8], text: &[u8]) -> bool {
            match (pattern, text) {
                ([b'*', rest @ ..], _) => {
                    (0..=text.len()).any(|skip_count| match_by_backtracking(rest, &text[skip_count..]))
                }
                ([first_token, rest @ ..], [byte, remaining_text @ ..]) => {
                    [b'?', *byte].contains(first_token) && match_by_backtracking(rest, remaining_text)
                }
                _ => pattern.is_empty() && text.is_empty(),
            }
        }
        let mut rng = fastrand::Rng::with_seed(1);
        let mut generate_text =
            |alphabet: &[u8]| (0..rng.usize(..8)).map(|_| *rng.choice(alphabet).unwrap()).collect();
        for _ in 0..20_000 {
            let (pattern, text): (Vec<u8>, Vec<u8>) = (generate_text(b"ab*?"), generate_text(b"ab"));
            assert_eq!(
                matches_pattern(&pattern, &text),
                match_by_backtracking(&pattern, &text),
                "{pattern:?} on {text:?}"
            );
        }
    }

    #[test]
    fn many_stars_do_not_backtrack_exponentially() {
        assert!(!matches_pattern(&[b"a*".repeat(200), b"b".to_vec()].concat(), &[b'a'; 1000]));
    }
}
