//! Set commands. Union, intersection and difference are in [`set_operations`].

pub mod set_operations;

use super::collection::pop::parse_optional_count;
use super::collection::random::{reply_with_random_elements, sample_distinct_indexes};
use super::collection::scan::reply_with_scan_page;
use super::collection::{
    ScratchMemory, edit_collection, edit_per_argument, reply_from_collection, reply_with_length,
};
use super::prelude::*;
use crate::resp::{OwnedArgs, ReplyWriter};
use crate::store::types::{Set, SetMember};

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("sadd key member...", -3, DENY_OOM | FAST | VERBATIM, INSERT_KEY, handle_sadd, "Adds members."),
        define_command("srem key member...", -3, WRITE | FAST | VERBATIM, DELETE_KEY, handle_srem, "Removes members."),
        define_command("smove source destination member", 4, DENY_OOM | FAST, SOURCE_AND_TARGET_KEYS, handle_smove, "Moves a member from one set to another."),
        define_command("spop key [count]", -2, WRITE_AFTER_REPLY | FAST, READ_DELETE_KEY, handle_spop, "Pops random members.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("scard key", 2, READ | FAST, INSPECT_KEY, reply_with_length::<Set>, "Counts the members."),
        define_command("sismember key member", 3, READ | FAST, INSPECT_KEY, handle_sismember, "Checks whether a value is a member."),
        define_command("smismember key member...", -3, READ | FAST, READ_KEY, handle_smismember, "Checks whether each of several values is a member."),
        define_command("smembers key", 2, READ, READ_KEY, handle_smembers, "Returns all members.")
            .with_tips(&[UNORDERED]),
        define_command("srandmember key [count]", -2, READ, READ_KEY, handle_srandmember, "Returns random members.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("sscan key cursor [MATCH pattern] [COUNT count]", -3, READ, READ_KEY, handle_sscan, "Returns a page of members and the next cursor.")
            .with_tips(&[NONDETERMINISTIC]),
    ];
    CommandGroup { name: "set", acl_category: Some("set"), commands }
}

fn write_members<'m>(
    reply: &mut ReplyWriter,
    member_count: usize,
    members: impl Iterator<Item = SetMember<'m>>,
) {
    reply.write_set_header(member_count);
    members.for_each(|member| reply.write_bulk(member));
}

fn handle_smembers(context: &mut CommandContext) -> CommandResult {
    reply_from_collection::<Set>(context, |set, reply| write_members(reply, set.len(), set.iter()))
}

fn handle_sadd(context: &mut CommandContext) -> CommandResult {
    edit_per_argument::<Set>(context, "sadd", |set, member| set.insert(member))
}

fn handle_srem(context: &mut CommandContext) -> CommandResult {
    edit_per_argument::<Set>(context, "srem", |set, member| set.remove(member))
}

fn handle_smove(context: &mut CommandContext) -> CommandResult {
    let source_key = context.declared_keys[0];
    let target_key = context.declared_keys[1];
    let member = context.args.get_argument(3);
    let (source_exists, is_member) =
        context.store.get_collection::<Set>(source_key).map(|set| (!set.is_empty(), set.contains(member)))?;
    let growth_bytes = if source_exists {
        context.store.get_collection::<Set>(target_key)?.estimate_growth_bytes(1)
    } else {
        0
    };
    if is_member && source_key.bytes() != target_key.bytes() {
        context.store.check_reservation(growth_bytes)?;
        edit_collection::<Set>(context, source_key, "srem", |set, _| Ok(set.remove(member)))?;
        context.propagate("srem", source_key, [member]);
        edit_collection::<Set>(context, target_key, "sadd", |set, _| Ok(set.insert(member)))?;
        context.propagate("sadd", target_key, [member]);
    }
    context.reply.write_flag(is_member);
    Ok(())
}

fn handle_spop(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let count_argument = parse_optional_count(context.args, CommandError::Syntax)?;
    let requested_count = count_argument.unwrap_or(1);
    let mut rng = context.store.rng().fork();
    let max_pop_count = if requested_count > 1 {
        requested_count.min(context.store.get_collection::<Set>(key)?.len())
    } else {
        requested_count
    };
    ScratchMemory::with_bytes(context.store, max_pop_count * size_of::<usize>())?;
    let effects = &context.server.effects;
    // If the popped members exceed the maximum delta size, the remaining set is logged instead.
    let mut popped_members = effects.has_subscribers().then(OwnedArgs::default);
    edit_collection::<Set>(context, key, "spop", |set, reply| {
        let mut indexes = sample_distinct_indexes(&mut rng, requested_count.min(set.len()), set.len());
        if indexes.len() < set.len() {
            rng.shuffle(&mut indexes);
        }
        match count_argument {
            Some(_) => reply.write_set_header(indexes.len()),
            None if set.is_empty() => reply.write_null(),
            None => {}
        }
        set.visit_members(&indexes, |member| {
            reply.write_bulk(&member);
            popped_members
                .take_if(|members| members.get_heap_bytes() + member.len() > effects.get_max_delta_bytes());
            if let Some(members) = &mut popped_members {
                members.push(&member);
            }
        });
        if indexes.is_empty() || reply.missing_bytes() > 0 {
            return Ok(false);
        }
        if indexes.len() == set.len() {
            *set = Set::default()
        } else {
            indexes.sort_unstable();
            set.remove_positions(&indexes)
        }
        Ok(true)
    })?;
    if let Some(members) = popped_members {
        context.propagate("srem", key, members.as_args().iter());
    }
    Ok(())
}

fn handle_sismember(context: &mut CommandContext) -> CommandResult {
    let member = context.args.get_argument(2);
    reply_from_collection::<Set>(context, |set, reply| reply.write_flag(set.contains(member)))
}

fn handle_smismember(context: &mut CommandContext) -> CommandResult {
    let members = context.args.skip(2);
    reply_from_collection::<Set>(context, |set, reply| {
        set.prefetch_elements(members.iter());
        reply.write_array_header(members.len());
        members.iter().for_each(|member| reply.write_flag(set.contains(member)));
    })
}

fn handle_srandmember(context: &mut CommandContext) -> CommandResult {
    reply_with_random_elements::<Set>(context, None, |member, _, reply| reply.write_bulk(member))
}

fn handle_sscan(context: &mut CommandContext) -> CommandResult {
    reply_with_scan_page::<Set>(context, |member, _, reply| reply.write_bulk(member))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn members_are_added_moved_and_removed() {
        assert_transcript(
            r#"
            SADD s 3 1 2 1        -> 3
            SMEMBERS s            -> ["1", "2", "3"]
            SMISMEMBER s 1 01     -> [1, 0]
            SREM s 2 9            -> 1
            SET text t            -> OK
            SMOVE s text 1        -> WRONGTYPE...
            SMOVE s s 1           -> 1
            SMOVE s other 1       -> 1
            SISMEMBER other 1     -> 1
            SSCAN s 0             -> ["0", ["3"]]
            SPOP s                -> "3"
            SPOP s                -> nil
            HELLO 3               -> {...
            SPOP other 5          -> set["1"]
            DBSIZE                -> 1
        "#,
        );
    }

    #[test]
    fn spop_returns_members_in_random_order() {
        let mut client = TestClient::new();
        for index in 100..200 {
            client.run_command(&["SADD", "s", &index.to_string()]);
        }
        assert!(!client.run_command(&["SPOP", "s", "50"]).trim_matches(['[', ']']).split(", ").is_sorted());
    }

    #[test]
    fn random_samples_are_distinct_and_cover_all_members() {
        let mut client = TestClient::new();
        for index in 0..200 {
            client.run_command(&["SADD", "s", &format!("m{index}")]);
        }
        let mut sample_members = |command, sample_count: usize| {
            let reply = client.run_command(&[command, "s", &sample_count.to_string()]);
            let members: BTreeSet<_> = reply.trim_matches(['[', ']']).split(", ").map(String::from).collect();
            assert_eq!(members.len(), sample_count);
            members
        };
        for sample_count in [20, 100] {
            assert_eq!(
                (0..300)
                    .flat_map(|_| sample_members("SRANDMEMBER", sample_count))
                    .collect::<BTreeSet<_>>()
                    .len(),
                200
            );
        }
        assert!(sample_members("SPOP", 150).is_disjoint(&sample_members("SPOP", 50)));
    }
}
