//! LCS: the longest common subsequence of two strings.

mod alignment;

use super::collection::ScratchMemory;
use super::prelude::*;
use alignment::{MatchRange, estimate_scratch_bytes, find_match_ranges};

/// The maximum size of the comparison matrix, as in Redis.
const MAX_MATRIX_CELLS: usize = 1 << 27;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("lcs first-key:key second-key:key [LEN] [IDX] [MINMATCHLEN length:integer] [WITHMATCHLEN]", -3, READ, const { &[KeyUsage::Read.with_range(1, 2, 1)] }, handle_lcs, "Finds the longest common subsequence of two strings."),
    ];
    CommandGroup { name: "string", acl_category: Some("string"), commands }
}

#[derive(Default)]
struct LcsOptions {
    returns_length: bool,
    returns_indexes: bool,
    min_match_length: i64,
    returns_match_lengths: bool,
}

fn parse_options(mut parser: OptionParser) -> CommandResult<LcsOptions> {
    let mut options = LcsOptions::default();
    while let Some(keyword) = parser.next_keyword() {
        match keyword.as_bytes() {
            b"LEN" => options.returns_length = true,
            b"IDX" => options.returns_indexes = true,
            b"MINMATCHLEN" => options.min_match_length = parser.parse_i64()?,
            b"WITHMATCHLEN" => options.returns_match_lengths = true,
            _ => return Err(CommandError::Syntax),
        }
    }
    if options.returns_length && options.returns_indexes {
        return Err(CommandError::other("If you want both the length and indexes, please just use IDX."));
    }
    Ok(options)
}

/// `LCS key1 key2 [LEN] [IDX] [MINMATCHLEN length] [WITHMATCHLEN]`
fn handle_lcs(context: &mut CommandContext) -> CommandResult {
    let keys = [context.declared_keys[0], context.declared_keys[1]];
    let [Ok(first_len), Ok(second_len)] = keys.map(|key| context.store.get_string_len(key)) else {
        return Err(CommandError::other("The specified keys must contain string values"));
    };
    let options = parse_options(OptionParser::new(context.args, 3))?;
    if (first_len + 1) * (second_len + 1) > MAX_MATRIX_CELLS {
        return Err(CommandError::other(
            "Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len",
        ));
    }
    ScratchMemory::with_bytes(
        context.store,
        first_len + second_len + estimate_scratch_bytes(first_len, second_len),
    )?;
    let mut copy_string =
        |key| context.store.get_string(key).map(|text| text.map(|text| text.to_contiguous().into_owned()));
    let first_text = copy_string(keys[0])?.unwrap_or_default();
    let second_text = copy_string(keys[1])?.unwrap_or_default();
    let mut matches = find_match_ranges(&first_text, &second_text);
    let subsequence_len = matches.iter().map(|match_range| match_range.first_range.len()).sum();

    if options.returns_indexes {
        matches.retain(|match_range| match_range.first_range.len() as i64 >= options.min_match_length);
        write_match_ranges(context, &matches, options.returns_match_lengths, subsequence_len);
    } else if options.returns_length {
        context.reply.write_count(subsequence_len);
    } else {
        context.reply.write_bulk(
            matches
                .into_iter()
                .rev()
                .flat_map(|match_range| &first_text[match_range.first_range])
                .copied()
                .collect::<Vec<_>>(),
        );
    }
    Ok(())
}

fn write_match_ranges(
    context: &mut CommandContext,
    matches: &[MatchRange],
    with_lengths: bool,
    subsequence_len: usize,
) {
    context.reply.write_map_header(2);
    context.reply.write_bulk("matches");
    context.reply.write_array_header(matches.len());
    for match_range in matches {
        context.reply.write_array_header(2 + usize::from(with_lengths));
        for range in [&match_range.first_range, &match_range.second_range] {
            context.reply.write_array_header(2);
            context.reply.write_count(range.start);
            context.reply.write_count(range.end - 1);
        }
        if with_lengths {
            context.reply.write_count(match_range.first_range.len());
        }
    }
    context.reply.write_bulk("len");
    context.reply.write_count(subsequence_len);
}

#[cfg(test)]
mod tests {
    use super::find_match_ranges;
    use crate::command::testing::assert_transcript;

    #[test]
    fn lcs_returns_text_length_or_ranges() {
        assert_transcript(
            r#"
            MSET a cold-larder b old-ladder             -> OK
            LCS a b                                     -> "old-lader"
            LCS a b LEN                                 -> 9
            LCS a b IDX MINMATCHLEN 4 WITHMATCHLEN      -> ["matches", [[[1, 6], [0, 5], 6]], "len", 9]
            LCS a none                                  -> ""
            SETRANGE long 20000 x                       -> 20001
            LCS long long                               -> ERR Insufficient memory...
        "#,
        );
    }

    #[test]
    fn length_matches_dynamic_programming_reference() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let [first_text, second_text] =
                [(); 2].map(|()| (0..rng.usize(..200)).map(|_| rng.u8(..5)).collect::<Vec<_>>());
            let mut row = vec![0; second_text.len() + 1];
            for byte in &first_text {
                let previous_row = row.clone();
                for (column_index, other_byte) in second_text.iter().enumerate() {
                    row[column_index + 1] = if byte == other_byte {
                        previous_row[column_index] + 1
                    } else {
                        row[column_index].max(previous_row[column_index + 1])
                    };
                }
            }
            let matches = find_match_ranges(&first_text, &second_text);
            assert!(matches.iter().all(|match_range| first_text[match_range.first_range.clone()]
                == second_text[match_range.second_range.clone()]));
            assert_eq!(
                matches.iter().map(|match_range| match_range.first_range.len()).sum::<usize>(),
                row[second_text.len()]
            );
        }
    }
}
