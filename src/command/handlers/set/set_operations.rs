//! Unions, intersections and differences of sets.

use super::write_members;
use crate::command::handlers::collection::arguments::parse_key_count;
use crate::command::handlers::collection::set_operations::SetOperation::{
    self, Difference, Intersection, Union,
};
use crate::command::handlers::collection::set_operations::{SetOperands, parse_limit};
use crate::command::handlers::collection::{ScratchMemory, store_result};
use crate::command::handlers::prelude::*;
use crate::store::types::{Set, SetMember};

const MAX_INTEGER_DIGITS: usize = 20;
const STORE_KEYS: &[KeySpec] = &[KeyUsage::Overwrite.with_index(1), KeyUsage::Read.with_start_index(2)];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("sunion key...", -2, READ, READ_ALL_KEYS, |context| reply_with_operation_result(context, Union), "Returns the union of sets.")
            .with_tips(&[UNORDERED]),
        define_command("sinter key...", -2, READ, READ_ALL_KEYS, |context| reply_with_operation_result(context, Intersection), "Returns the intersection of sets.")
            .with_tips(&[UNORDERED]),
        define_command("sdiff key...", -2, READ, READ_ALL_KEYS, |context| reply_with_operation_result(context, Difference), "Returns the first set minus the other sets.")
            .with_tips(&[UNORDERED]),
        define_command("sunionstore destination key...", -3, DENY_OOM | OVERWRITES_TARGET, STORE_KEYS, |context| store_operation_result(context, Union), "Stores the union of sets."),
        define_command("sinterstore destination key...", -3, DENY_OOM | OVERWRITES_TARGET, STORE_KEYS, |context| store_operation_result(context, Intersection), "Stores the intersection of sets."),
        define_command("sdiffstore destination key...", -3, DENY_OOM | OVERWRITES_TARGET, STORE_KEYS, |context| store_operation_result(context, Difference), "Stores the first set minus the other sets."),
        define_command("sintercard numkeys key... [LIMIT limit]", -3, READ, const { &[KeyUsage::Read.with_count_at(1)] }, handle_sintercard, "Counts the members in the intersection of sets."),
    ];
    CommandGroup { name: "set", acl_category: Some("set"), commands }
}

fn store_operation_result(context: &mut CommandContext, operation: SetOperation) -> CommandResult {
    let mut operands = SetOperands::from_keys(context, &context.declared_keys[1..], false)?;
    let result = if let Some(values) = operands.compute_integer_members(context.store, operation)? {
        ScratchMemory::reserve_for_members(context.store, values.iter().map(|_| MAX_INTEGER_DIGITS))?;
        Set::from_integers(&values)
    } else if operation == Union {
        operands.compute_set_union(context.store)?
    } else {
        operands.compute_set(context.store, operation)?
    };
    store_result::<Set>(context, context.declared_keys[0], context.command.name, result)
}

fn reply_with_operation_result(context: &mut CommandContext, operation: SetOperation) -> CommandResult {
    let mut operands = SetOperands::from_keys(context, context.declared_keys, false)?;
    if let Some(values) = operands.compute_integer_members(context.store, operation)? {
        write_members(context.reply, values.len(), values.into_iter().map(SetMember::from));
    } else {
        let members = operands.compute_members(context.store, operation)?;
        write_members(context.reply, members.len(), members.into_iter().map(|(member, _)| member));
    }
    Ok(())
}

fn handle_sintercard(context: &mut CommandContext) -> CommandResult {
    let key_count = parse_key_count(&context.args[1])?;
    if key_count > context.args.len() - 2 {
        return Err(CommandError::other("Number of keys can't be greater than number of args"));
    }
    let limit = parse_limit(OptionParser::new(context.args, 2 + key_count))?;
    SetOperands::from_keys(context, context.declared_keys, false)?
        .reply_with_intersection_count(context, limit)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn missing_key_is_treated_as_empty_set() {
        assert_transcript(
            r#"
            SADD a 1 2 3                   -> 3
            SADD b 4 3 2                   -> 3
            SUNION a none b                -> ["1", "2", "3", "4"]
            SINTER a b                     -> ["2", "3"]
            SINTER a none                  -> []
            SDIFF a b                      -> ["1"]
            SDIFF a no no no no no b       -> ["1"]
            SINTERCARD 2 a b LIMIT 1       -> 1
            SINTERCARD 3 a b               -> ERR Number of keys can't be greater than number of args
        "#,
        );
    }

    #[test]
    fn stored_result_overwrites_key_and_clears_ttl() {
        assert_transcript(
            r#"
            SADD a x y               -> 2
            SETEX out 9 text         -> OK
            SINTER none out          -> WRONGTYPE...
            SUNIONSTORE out a        -> 2
            TTL out                  -> -1
            SDIFFSTORE out out a     -> 0
            EXISTS out               -> 0
        "#,
        );
    }

    #[test]
    fn operations_match_model_for_all_encoding_pairs() {
        let mut client = TestClient::new();
        let sets = [("numbers", 0..400), ("more", 300..700), ("large", 350..1500), ("texts", 390..410)];
        let models = sets.map(|(key, ids)| {
            let members: BTreeSet<_> =
                ids.map(|id| id.to_string()).chain((key == "texts").then(|| "a".into())).collect();
            client.run_command(
                &["SADD", key].into_iter().chain(members.iter().map(String::as_str)).collect::<Vec<_>>(),
            );
            (key, members)
        });
        for ((first_key, first_members), (second_key, second_members)) in models
            .iter()
            .flat_map(|first_model| models.iter().map(move |second_model| (first_model, second_model)))
        {
            for (command, expected) in [
                ("SUNION", first_members | second_members),
                ("SINTER", first_members & second_members),
                ("SDIFF", first_members - second_members),
            ] {
                client.run_command(&[&format!("{command}STORE"), "out", first_key, second_key]);
                for reply in [
                    client.run_command(&[command, first_key, second_key]),
                    client.run_command(&["SMEMBERS", "out"]),
                ] {
                    let mut members: Vec<_> = reply.split('"').skip(1).step_by(2).collect();
                    members.sort_unstable();
                    assert!(members.into_iter().eq(&expected), "{command} {first_key} {second_key}");
                }
            }
        }
    }

    #[test]
    fn result_exceeding_maxmemory_is_rejected_atomically() {
        let mut client =
            TestClient::with_settings(&[("maxmemory", "32mb"), ("maxmemory-policy", "noeviction")]);
        for index in 0..200 {
            assert_eq!(client.run_command(&["SADD", "a", &format!("{}{index}", "m".repeat(90_000))]), "1");
        }
        client.assert_transcript(
            "
            SUNIONSTORE out a   -> OOM...
            EXISTS out          -> 0
            SPOP a 200          -> OOM reply is too large...
            SCARD a             -> 200
        ",
        );
    }
}
