//! Commands that operate on entire databases.

use super::prelude::*;
use crate::acl::KeyPermissions;
use crate::resp::Args;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("dbsize", 1, READ | FAST | FILTERS_KEYS, NO_KEYS, handle_dbsize, "Counts the keys in the selected database.")
            .with_tips(&[ALL_SHARDS, SUM_REPLIES]),
        define_command("flushdb [ASYNC | SYNC]", -1, WRITE | DANGEROUS | EXCLUSIVE, NO_KEYS, |context| flush_databases(context, Some(context.session.database)), "Deletes all keys of the selected database.")
            .with_tips(&[ALL_SHARDS, ALL_SUCCEEDED]),
        define_command("flushall [ASYNC | SYNC]", -1, WRITE | DANGEROUS | EXCLUSIVE, NO_KEYS, |context| flush_databases(context, None), "Deletes all keys of all databases.")
            .with_tips(&[ALL_SHARDS, ALL_SUCCEEDED]),
        define_command("swapdb first-db:integer second-db:integer", 3, WRITE | FAST | DANGEROUS | EXCLUSIVE, NO_KEYS, handle_swapdb, "Exchanges two databases.")
            .with_acl_resources(|_, request| request.key_prefixes.push((b"", KeyPermissions::all()))),
    ];
    CommandGroup { name: "server", acl_category: Some("keyspace"), commands }
}

fn handle_dbsize(context: &mut CommandContext) -> CommandResult {
    let stats =
        context.store.run_exclusively(|store| store.store().get_database_stats(context.session.database));
    context.reply.write_count(stats.key_count as usize);
    Ok(())
}

/// Flushes `database`, or all databases for `None`. SYNC and ASYNC are equivalent: the keys are removed
/// immediately, and their memory is freed in the background.
fn flush_databases(context: &mut CommandContext, database: Option<u8>) -> CommandResult {
    if !is_flush_mode(context.args.skip(1)) {
        return Err(CommandError::Syntax);
    }
    context.server.events.handle_database_flush(database);
    context.server.effects.record_flush(database);
    match database {
        Some(database) => context.store.flush_database(database),
        None => context.store.flush_all_databases(),
    }
    context.reply.write_ok();
    Ok(())
}

pub fn is_flush_mode(arguments: Args) -> bool {
    arguments.len() <= 1
        && arguments
            .iter()
            .all(|argument| matches!(OptionKeyword::new(argument).as_bytes(), b"SYNC" | b"ASYNC"))
}

fn handle_swapdb(context: &mut CommandContext) -> CommandResult {
    context.reject_in_cluster_mode("SWAPDB")?;
    let [first_database, second_database] = [(1, "first"), (2, "second")].map(|(index, ordinal)| {
        match parse::parse_database_index(&context.args[index]) {
            parse_result @ (Ok(_) | Err(CommandError::NoSuchDatabase)) => Ok(parse_result),
            Err(_) => Err(CommandError::other(format!("invalid {ordinal} DB index"))),
        }
    });
    // As in Redis, a malformed index is reported before an out-of-range one.
    let first_database = first_database?;
    let second_database = second_database?;
    let first_database = first_database?;
    let second_database = second_database?;
    context.store.swap_databases(first_database, second_database);
    context.server.effects.record_swap(first_database, second_database);
    context.server.events.handle_database_swap(first_database, second_database, |database, key| {
        context.store.has_record(database, key)
    });
    context.reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn a_watch_detects_a_key_that_is_swapped_in_and_removed_again() {
        for removal_transcript in ["SWAPDB 0 1 -> OK", "FLUSHALL -> OK"] {
            let mut client = TestClient::new();
            client.assert_transcript("WATCH k -> OK");
            TestClient::connect_to(&client.server).assert_transcript(&format!(
                "SELECT 1 -> OK\n SET k 1 -> OK\n SWAPDB 0 1 -> OK\n {removal_transcript}"
            ));
            client.assert_transcript("MULTI -> OK\n EXEC -> nil");
        }
    }

    #[test]
    fn databases_are_flushed_and_swapped_separately() {
        assert_transcript(
            r#"
            SET k zero       -> OK
            SELECT 1         -> OK
            MSET k one l 1   -> OK
            SWAPDB 0 1       -> OK
            GET k            -> "zero"
            FLUSHDB ASYNC    -> OK
            DBSIZE           -> 0
            SELECT 0         -> OK
            DBSIZE           -> 2
            FLUSHALL now     -> ERR syntax error
            SWAPDB 99 x      -> ERR invalid second DB index
            SWAPDB 2147483648 0 -> ERR invalid first DB index
            SELECT 2147483648   -> ERR value is out of range, value must between -2147483648 and 2147483647
            FLUSHALL         -> OK
            GET k            -> nil
        "#,
        );
    }
}
