//! MEMORY: memory usage per key and per category.

use std::sync::atomic::Ordering::Relaxed;

use super::object::{INSPECT_SECOND_ARGUMENT, reply_with_key_metric};
use super::prelude::*;
use crate::command::spec::define_container;
use crate::memory::MemoryCategory;
use crate::store::DATABASE_COUNT;
use crate::sys::allocator::format_allocator_report;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_container("memory", "Inspects memory usage."),
        define_command("memory|usage key [SAMPLES count]", -3, READ | IGNORES_VALUES, INSPECT_SECOND_ARGUMENT, handle_memory_usage, "Returns a key's stored size in bytes."),
        define_command("memory|stats", 2, NONE, NO_KEYS, handle_memory_stats, "Returns memory usage by category.")
            .with_tips(&[NONDETERMINISTIC, ALL_SHARDS, SPECIAL_REPLIES]),
        define_command("memory|doctor", 2, NONE, NO_KEYS, handle_memory_doctor, "Summarizes the memory usage and the evictions.")
            .with_tips(&[NONDETERMINISTIC, ALL_SHARDS, SPECIAL_REPLIES]),
        define_command("memory|malloc-stats", 2, NONE, NO_KEYS, handle_memory_malloc_stats, "Returns the allocator's own report.")
            .with_tips(&[NONDETERMINISTIC, ALL_SHARDS, SPECIAL_REPLIES]),
        define_command("memory|purge", 2, NONE, NO_KEYS, handle_memory_purge, "Returns the allocator's free pages to the system.")
            .with_tips(&[ALL_SHARDS, ALL_SUCCEEDED]),
    ];
    CommandGroup { name: "server", acl_category: None, commands }
}

fn handle_memory_usage(context: &mut CommandContext) -> CommandResult {
    let mut options = OptionParser::new(context.args, 3);
    while let Some(option) = options.next_keyword() {
        // SAMPLES is validated and ignored, because sizes are tracked exactly.
        if option.as_bytes() != b"SAMPLES" || options.parse_i64()? < 0 {
            return Err(CommandError::Syntax);
        }
    }
    let can_see_stored_sizes = context.session.can_see_stored_sizes();
    reply_with_key_metric(context, |key_info| {
        if can_see_stored_sizes { key_info.memory_bytes } else { key_info.uncompressed_memory_bytes }
    })
}

fn handle_memory_stats(context: &mut CommandContext) -> CommandResult {
    let store = &context.server.store;
    let budget = &context.server.store.budget;
    let key_count = context.store.run_exclusively(|_| {
        (0..DATABASE_COUNT as u8).map(|database| store.get_database_stats(database).key_count as usize).sum()
    });
    let mut metrics = vec![
        ("peak.allocated", context.server.stats.update_peak_memory(store)),
        ("total.allocated", budget.estimate_used_bytes()),
        ("clients.normal", budget.sum_client_bytes()),
        ("overhead.index", budget.get_charged_bytes(MemoryCategory::Index)),
        ("overhead.compression", budget.get_charged_bytes(MemoryCategory::Compression)),
        ("overhead.other", budget.get_charged_bytes(MemoryCategory::Other)),
        ("overhead.process", budget.get_untracked_bytes()),
        ("keys.count", key_count),
    ];
    if context.session.can_see_stored_sizes() {
        let dataset_bytes = budget.get_dataset_bytes();
        metrics.extend([
            ("keys.bytes-per-key", dataset_bytes.checked_div(key_count).unwrap_or(0)),
            ("dataset.bytes", dataset_bytes),
        ]);
    }
    context.reply.write_map_header(metrics.len());
    for (name, value) in metrics {
        context.reply.write_bulk(name);
        context.reply.write_count(value);
    }
    Ok(())
}

fn handle_memory_doctor(context: &mut CommandContext) -> CommandResult {
    let server = context.server;
    let budget = &server.store.budget;
    let report = format!(
        "The process uses {} of its {} bytes of 'maxmemory', of which client buffers take {}.\n\
         Evicted keys: {}. Clients that were disconnected for their buffers: {}.\n",
        budget.estimate_used_bytes(),
        budget.limit_bytes(),
        budget.sum_client_bytes(),
        server.store.get_operation_stats().evicted_key_count,
        server.events.clients.evicted_client_count.load(Relaxed),
    );
    context.reply.write_verbatim_string(b"txt", report);
    Ok(())
}

fn handle_memory_malloc_stats(context: &mut CommandContext) -> CommandResult {
    context.reply.write_verbatim_string(b"txt", format_allocator_report());
    Ok(())
}

fn handle_memory_purge(context: &mut CommandContext) -> CommandResult {
    context.server.store.budget.purge_dirty_pages();
    context.reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::TestClient;

    #[test]
    fn reports_name_the_limit_and_the_allocator() {
        let mut client = TestClient::new();
        assert!(client.run_command(&["MEMORY", "DOCTOR"]).contains("of its 67108864 bytes"));
        let has_jemalloc = client.run_command(&["MEMORY", "MALLOC-STATS"]).contains("jemalloc");
        assert_eq!(has_jemalloc, cfg!(not(address_sanitizer)));
    }

    #[test]
    fn memory_usage_is_value_size_plus_small_overhead() {
        let mut client = TestClient::with_settings(&[("compression", "none")]);
        client.run_command(&["SET", "k", &"v".repeat(1000)]);
        let usage_bytes: usize =
            client.run_command(&["MEMORY", "USAGE", "k", "SAMPLES", "0"]).parse().unwrap();
        assert!((1001..1040).contains(&usage_bytes), "{usage_bytes}");
        client.assert_transcript("MEMORY USAGE none -> nil \n MEMORY USAGE k SAMPLES -1 -> ERR syntax error");
    }
}
