//! Union, intersection and difference of sorted sets. Unsorted sets are accepted as operands.

use super::{build_sorted_set_group, write_members};
use crate::command::handlers::collection::set_operations::SetOperation::{
    self, Difference, Intersection, Union,
};
use crate::command::handlers::collection::set_operations::{
    ScoreAggregation, ScoredMember, SetOperands, parse_limit,
};
use crate::command::handlers::collection::{ScratchMemory, store_result};
use crate::command::handlers::prelude::*;
use crate::store::types::SortedSet;
use crate::util::number::parse_float;

const OPERAND_KEYS: &[KeySpec] = &[KeyUsage::Read.with_count_at(1)];
const STORE_KEYS: &[KeySpec] = &[KeyUsage::Overwrite.with_index(1), KeyUsage::Read.with_count_at(2)];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    build_sorted_set_group(vec![
        define_command("zunion numkeys key... [WEIGHTS weight...] [AGGREGATE <SUM | MIN | MAX | COUNT>] [WITHSCORES]", -3, READ, OPERAND_KEYS, |context| reply_with_operation_result(context, Union), "Returns the union of sorted sets."),
        define_command("zinter numkeys key... [WEIGHTS weight...] [AGGREGATE <SUM | MIN | MAX | COUNT>] [WITHSCORES]", -3, READ, OPERAND_KEYS, |context| reply_with_operation_result(context, Intersection), "Returns the intersection of sorted sets."),
        define_command("zdiff numkeys key... [WITHSCORES]", -3, READ, OPERAND_KEYS, |context| reply_with_operation_result(context, Difference), "Returns the first sorted set minus the others."),
        define_command("zunionstore destination numkeys key... [WEIGHTS weight...] [AGGREGATE <SUM | MIN | MAX | COUNT>]", -4, DENY_OOM | OVERWRITES_TARGET, STORE_KEYS, |context| store_operation_result(context, Union), "Stores the union of sorted sets."),
        define_command("zinterstore destination numkeys key... [WEIGHTS weight...] [AGGREGATE <SUM | MIN | MAX | COUNT>]", -4, DENY_OOM | OVERWRITES_TARGET, STORE_KEYS, |context| store_operation_result(context, Intersection), "Stores the intersection of sorted sets."),
        define_command("zdiffstore destination numkeys key...", -4, DENY_OOM | OVERWRITES_TARGET, STORE_KEYS, |context| store_operation_result(context, Difference), "Stores the first sorted set minus the others."),
        define_command("zintercard numkeys key... [LIMIT limit]", -3, READ, OPERAND_KEYS, handle_zintercard, "Counts the members in the intersection of sorted sets."),
    ])
}

/// Reads `numkeys key...`, which follows the destination if `is_store`. Returns the operands and a parser for
/// the remaining options.
fn read_operands<'a>(
    context: &mut CommandContext<'a, '_>,
    is_store: bool,
) -> CommandResult<(SetOperands, OptionParser<'a>)> {
    let target_key_count = usize::from(is_store);
    if parse::parse_i64(&context.args[1 + target_key_count])? < 1 {
        return Err(CommandError::other(format!(
            "at least 1 input key is needed for '{}' command",
            context.command.name
        )));
    }
    match &context.declared_keys[target_key_count..] {
        // The request has fewer keys than `numkeys`.
        [] => Err(CommandError::Syntax),
        keys => Ok((
            SetOperands::from_keys(context, keys, true)?,
            OptionParser::new(context.args, 2 + target_key_count + keys.len()),
        )),
    }
}

/// Returns the operands with WEIGHTS and AGGREGATE applied, and whether WITHSCORES is present.
fn parse_operation(
    context: &mut CommandContext,
    operation: SetOperation,
    is_store: bool,
) -> CommandResult<(SetOperands, bool)> {
    let (mut operands, mut options) = read_operands(context, is_store)?;
    let mut with_scores = false;
    while let Some(keyword) = options.next_keyword() {
        match keyword.as_bytes() {
            b"WEIGHTS"
                if operation != Difference
                    && options.get_remaining_args().len() >= operands.iter_weights_mut().len() =>
            {
                for weight in operands.iter_weights_mut() {
                    *weight = parse_float(options.next_value()?)
                        .ok_or(CommandError::other("weight value is not a float"))?;
                }
            }
            b"AGGREGATE" if operation != Difference => {
                operands.aggregation = match OptionKeyword::new(options.next_value()?).as_bytes() {
                    b"SUM" => ScoreAggregation::Sum,
                    b"MIN" => ScoreAggregation::Min,
                    b"MAX" => ScoreAggregation::Max,
                    b"COUNT" => ScoreAggregation::Count,
                    _ => return Err(CommandError::Syntax),
                }
            }
            b"WITHSCORES" if !is_store => with_scores = true,
            _ => return Err(CommandError::Syntax),
        }
    }
    Ok((operands, with_scores))
}

fn compute_sorted_members<'o>(
    context: &CommandContext,
    operands: &'o mut SetOperands,
    operation: SetOperation,
) -> CommandResult<Vec<ScoredMember<'o>>> {
    let mut members = operands.compute_members(context.store, operation)?;
    // Turns -0 into 0.
    members.iter_mut().for_each(|(_, score)| *score += 0.0);
    members.sort_unstable_by(|first_member, second_member| {
        first_member.1.total_cmp(&second_member.1).then_with(|| first_member.0.cmp(&second_member.0))
    });
    Ok(members)
}

fn reply_with_operation_result(context: &mut CommandContext, operation: SetOperation) -> CommandResult {
    let (mut operands, with_scores) = parse_operation(context, operation, false)?;
    let members = compute_sorted_members(context, &mut operands, operation)?;
    write_members(context.reply, members.len(), members.into_iter(), with_scores);
    Ok(())
}

fn store_operation_result(context: &mut CommandContext, operation: SetOperation) -> CommandResult {
    let (mut operands, _) = parse_operation(context, operation, true)?;
    let members = compute_sorted_members(context, &mut operands, operation)?;
    ScratchMemory::reserve_for_members(context.store, members.iter().map(|(member, _)| member.len()))?;
    store_result::<SortedSet>(
        context,
        context.declared_keys[0],
        context.command.name,
        SortedSet::from_sorted(&members),
    )
}

fn handle_zintercard(context: &mut CommandContext) -> CommandResult {
    let (operands, options) = read_operands(context, false)?;
    operands.reply_with_intersection_count(context, parse_limit(options)?)
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn aggregate_count_sums_the_weights_of_the_operands_with_a_member() {
        assert_transcript(
            r#"
            ZADD a 5 x inf y                                      -> 2
            SADD b y                                              -> 1
            ZUNION 2 a b AGGREGATE COUNT WITHSCORES               -> ["x", "1", "y", "2"]
            ZINTER 2 a b WEIGHTS 3 4 AGGREGATE COUNT WITHSCORES   -> ["y", "7"]
        "#,
        );
    }

    #[test]
    fn scores_are_weighted_and_aggregated() {
        assert_transcript(
            r#"
            ZADD a 1 x 2 y                               -> 2
            SADD b y z                                   -> 2
            ZUNION 2 a b WITHSCORES                      -> ["x", "1", "z", "1", "y", "3"]
            ZINTER 2 a b WEIGHTS 1 5 AGGREGATE MAX WITHSCORES -> ["y", "5"]
            ZINTER 2 a a WEIGHTS inf -inf WITHSCORES     -> ["x", "0", "y", "0"]
            ZINTERCARD 2 a b                             -> 1
            ZDIFFSTORE a 2 a b                           -> 1
            ZRANGE a 0 -1                                -> ["x"]
            ZDIFF 1 a WEIGHTS 1                          -> ERR syntax error
            ZUNION 3 a b                                 -> ERR syntax error
            ZUNIONSTORE out 0 a                          -> ERR at least 1 input key is needed for 'zunionstore' command
        "#,
        );
    }
}
