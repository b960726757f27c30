//! The INFO sections and their fields. Clients look fields up by section, so each is in the same section as in Redis.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{InfoBuilder, InfoSection, InfoValue};
use crate::clients::ClientFlags;
use crate::command::{REDIS_VERSION, ServerState, table};
use crate::memory::{KIB, MemoryCategory};
use crate::notify::SubscriptionType;
use crate::store::DATABASE_COUNT;
use crate::sys::process::{
    get_os_description, get_physical_memory_bytes, read_cpu_time, read_resident_bytes,
};

pub const SECTIONS: &[InfoSection] = &[
    InfoSection { title: "Server", is_default: true, collector: collect_server_info },
    InfoSection { title: "Clients", is_default: true, collector: collect_clients_info },
    InfoSection { title: "Memory", is_default: true, collector: collect_memory_info },
    InfoSection { title: "Compression", is_default: true, collector: collect_compression_info },
    InfoSection { title: "Persistence", is_default: true, collector: collect_persistence_info },
    InfoSection { title: "Disk", is_default: true, collector: collect_disk_info },
    InfoSection { title: "Stats", is_default: true, collector: collect_stats_info },
    InfoSection { title: "Replication", is_default: true, collector: collect_replication_info },
    InfoSection { title: "CPU", is_default: true, collector: collect_cpu_info },
    InfoSection { title: "Modules", is_default: true, collector: |_, _| {} },
    InfoSection { title: "Commandstats", is_default: false, collector: collect_command_stats },
    InfoSection { title: "Errorstats", is_default: true, collector: collect_error_stats },
    InfoSection { title: "Latencystats", is_default: false, collector: collect_latency_stats },
    InfoSection {
        title: "Cluster",
        is_default: true,
        collector: |server, builder| _ = builder.add_field("cluster_enabled", server.cluster.is_some()),
    },
    InfoSection { title: "Keyspace", is_default: true, collector: collect_keyspace_info },
];

static OS_DESCRIPTION: LazyLock<String> = LazyLock::new(get_os_description);
static EXECUTABLE_PATH: LazyLock<String> =
    LazyLock::new(|| std::env::current_exe().unwrap_or_default().display().to_string());

#[rustfmt::skip]
fn collect_server_info(server: &ServerState, builder: &mut InfoBuilder) {
    let config = server.get_config();
    let uptime_secs = (server.store.clock.get_time_ms() - server.stats.started_at_ms) / 1000;
    builder.add_field("redis_version", REDIS_VERSION);
    // Tools parse these two fields. These values identify a release build.
    builder.add_field("redis_git_sha1", "00000000");
    builder.add_field("redis_git_dirty", false);
    builder.add_field("larder_version", env!("CARGO_PKG_VERSION"));
    builder.add_field("redis_mode", if server.cluster.is_some() { "cluster" } else { "standalone" });
    builder.add_field("os", OS_DESCRIPTION.as_str());
    builder.add_field("arch_bits", u64::from(usize::BITS));
    builder.add_field("multiplexing_api", "epoll");
    builder.add_field("process_id", u64::from(std::process::id()));
    builder.add_field("process_supervised", "no");
    builder.add_field("run_id", server.stats.run_id.clone());
    builder.add_field("tcp_port", u64::from(config.port));
    builder.add_field("server_time_usec", InfoValue::Microseconds(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()));
    builder.add_field("uptime_in_seconds", uptime_secs).set_metric("uptime_seconds", "Time since startup.");
    builder.add_field("uptime_in_days", uptime_secs / (24 * 60 * 60));
    builder.add_field("executable", EXECUTABLE_PATH.as_str());
    builder.add_field("threads", server.store.get_thread_plan().count_workers()).set_metric("threads", "Worker threads.");
}

#[rustfmt::skip]
fn collect_clients_info(server: &ServerState, builder: &mut InfoBuilder) {
    let statuses: Vec<_> = server.events.clients.filter_clients(|_| true).iter().map(|client| *client.status.lock()).collect();
    let count_flagged = |flag| statuses.iter().filter(|status| status.flags.contains(flag)).count();
    builder.add_field("connected_clients", statuses.len()).set_metric("connected_clients", "Open connections.");
    builder.add_field("maxclients", server.get_config().maxclients).set_metric("max_clients", "Maximum number of connections.");
    builder.add_field("blocked_clients", count_flagged(ClientFlags::BLOCKED)).set_metric("blocked_clients", "Clients with a blocked command.");
    builder.add_field("tracking_clients", count_flagged(ClientFlags::TRACKING)).set_metric("tracking_clients", "Clients with client-side caching enabled.");
    builder.add_field("pubsub_clients", count_flagged(ClientFlags::SUBSCRIBED)).set_metric("pubsub_clients", "Clients with a subscription.");
    builder.add_field("total_blocking_keys", server.events.waiters.count_blocking_keys());
    builder.add_field("total_blocking_keys_on_nokey", server.events.waiters.count_keys_waking_on_delete());
    builder.add_field("watching_clients", statuses.iter().filter(|status| status.watched_key_count > 0).count());
}

#[rustfmt::skip]
fn collect_memory_info(server: &ServerState, builder: &mut InfoBuilder) {
    let budget = &server.store.budget;
    let used_bytes = budget.estimate_used_bytes();
    let peak_bytes = server.stats.update_peak_memory(&server.store);
    let resident_bytes = read_resident_bytes().unwrap_or(used_bytes);
    let dataset_bytes = budget.get_dataset_bytes();
    builder.add_field("used_memory", used_bytes).set_metric("memory_used_bytes", "Memory that counts against the limit.");
    builder.add_field("used_memory_human", format_byte_size(used_bytes));
    builder.add_field("used_memory_rss", resident_bytes).set_metric("memory_resident_bytes", "The process's resident size.");
    builder.add_field("used_memory_rss_human", format_byte_size(resident_bytes));
    builder.add_field("used_memory_peak", peak_bytes).set_metric("memory_peak_bytes", "Peak memory usage.");
    builder.add_field("used_memory_peak_human", format_byte_size(peak_bytes));
    builder.add_field("used_memory_peak_perc", format_percentage(used_bytes, peak_bytes));
    builder.add_field("used_memory_overhead", used_bytes.saturating_sub(dataset_bytes)).mark_size_sensitive();
    builder.add_field("used_memory_dataset", dataset_bytes).set_metric("memory_data_bytes", "Memory for keys and values.").mark_size_sensitive();
    builder.add_field("used_memory_dataset_perc", format_percentage(dataset_bytes, used_bytes)).mark_size_sensitive();
    builder.add_field("total_system_memory", get_physical_memory_bytes());
    builder.add_field("total_system_memory_human", format_byte_size(get_physical_memory_bytes()));
    builder.add_field("used_memory_index", budget.get_charged_bytes(MemoryCategory::Index)).set_metric("memory_index_bytes", "Memory for the key index.");
    let script_stats = server.scripts.get_stats();
    builder.add_field("used_memory_lua", script_stats.used_bytes).set_metric("memory_scripts_bytes", "Memory for scripts and the Lua VM.");
    builder.add_field("used_memory_lua_human", format_byte_size(script_stats.used_bytes));
    builder.add_field("used_memory_vm_eval", script_stats.used_bytes);
    builder.add_field("number_of_cached_scripts", script_stats.script_count).set_metric("cached_scripts", "Scripts that EVALSHA can run.");
    let function_stats = server.functions.get_stats();
    let libraries = &server.store.libraries;
    builder.add_field("number_of_functions", function_stats.function_count).set_metric("functions", "Functions that FCALL can run.");
    builder.add_field("number_of_libraries", libraries.count_libraries());
    builder.add_field("used_memory_vm_functions", function_stats.used_bytes).set_metric("memory_functions_bytes", "Memory for the Lua VM of the functions.");
    builder.add_field("used_memory_vm_total", script_stats.used_bytes + function_stats.used_bytes);
    builder.add_field("used_memory_functions", libraries.get_used_bytes());
    builder.add_field("maxmemory", budget.limit_bytes()).set_metric("memory_limit_bytes", "The limit on the process's resident size.");
    builder.add_field("maxmemory_human", format_byte_size(budget.limit_bytes()));
    builder.add_field("maxmemory_policy", server.get_config().maxmemory_policy.to_string());
    builder.add_field("mem_fragmentation_ratio", compute_ratio(resident_bytes as u64, used_bytes as u64));
    builder.add_field("mem_fragmentation_bytes", resident_bytes.saturating_sub(used_bytes));
    builder.add_field("mem_clients_normal", budget.sum_client_bytes()).set_metric("memory_clients_bytes", "Memory for requests and replies in transit.");
    builder.add_field("mem_allocator", "jemalloc");
    builder.add_field("active_defrag_running", false);
    builder.add_field("lazyfree_pending_objects", server.store.count_pending_lazy_frees());
}

#[rustfmt::skip]
fn collect_compression_info(server: &ServerState, builder: &mut InfoBuilder) {
    let store = &server.store;
    let codec_stats = store.codecs.get_stats();
    let database_stats = (0..DATABASE_COUNT as u8).map(|database| store.get_database_stats(database));
    let (raw_bytes, stored_bytes) = database_stats.fold((0, 0), |(raw_bytes, stored_bytes), stats| (raw_bytes + stats.raw_bytes, stored_bytes + stats.stored_bytes));
    builder.add_field("compression", store.codecs.mode().as_str());
    builder.add_field("raw_bytes", raw_bytes).set_metric("values_raw_bytes", "Uncompressed size of all values.");
    builder.add_field("stored_bytes", stored_bytes).set_metric("values_stored_bytes", "Stored size of all values in memory.").mark_size_sensitive();
    builder.add_field("compression_ratio", compute_ratio(raw_bytes, stored_bytes)).mark_size_sensitive();
    builder.add_field("dictionaries", codec_stats.dictionary_count).set_metric("dictionaries", "Compression dictionaries in memory.");
    builder.add_field("dictionary_bytes", codec_stats.dictionary_bytes).set_metric("dictionaries_bytes", "Memory for the dictionaries.");
    builder.add_field("dictionaries_trained", codec_stats.training_count).set_metric("dictionaries_trained_total", "Dictionaries that were trained.");
    builder.add_field("dictionaries_adopted", codec_stats.adopted_count).set_metric("dictionaries_adopted_total", "Dictionaries that passed holdout evaluation.");
    builder.add_field("compressions", codec_stats.compression_count).set_metric("compressions_total", "Attempts to compress a value.");
    builder.add_field("decompressions", codec_stats.decompression_count).set_metric("decompressions_total", "Values that were decompressed.");
    builder.add_field("used_cpu_compression", codec_stats.compress_time).set_metric("compression_seconds_total", "Time spent compressing.");
    builder.add_field("used_cpu_decompression", codec_stats.decompress_time).set_metric("decompression_seconds_total", "Time spent decompressing.");
    builder.add_field("used_cpu_training", codec_stats.training_time).set_metric("training_seconds_total", "Time spent training dictionaries.");
}

#[rustfmt::skip]
fn collect_persistence_info(server: &ServerState, builder: &mut InfoBuilder) {
    let snapshot_status = server.snapshots.get_status();
    builder.add_field("loading", false);
    builder.add_field("async_loading", false);
    builder.add_field("rdb_changes_since_last_save", server.store.get_operation_stats().change_count.saturating_sub(snapshot_status.saved_change_count));
    builder.add_field("rdb_bgsave_in_progress", snapshot_status.is_saving).set_metric("snapshot_in_progress", "Whether a snapshot is being written.");
    builder.add_field("rdb_last_save_time", snapshot_status.last_saved_at_unix_secs).set_metric("snapshot_last_time_seconds", "Unix time of the last save, or of startup if there was none.");
    builder.add_field("rdb_last_bgsave_status", if snapshot_status.has_last_save_failed { "err" } else { "ok" });
    builder.add_field("rdb_saves", snapshot_status.save_count).set_metric("snapshots_total", "Snapshots that SAVE and BGSAVE wrote.");
    builder.add_field("aof_enabled", false);
    builder.add_field("aof_rewrite_in_progress", false);
    builder.add_field("aof_rewrite_scheduled", false);
    builder.add_field("aof_last_bgrewrite_status", "ok");
    builder.add_field("aof_last_write_status", "ok");
}

#[rustfmt::skip]
fn collect_disk_info(server: &ServerState, builder: &mut InfoBuilder) {
    builder.add_field("disk_enabled", server.store.disk_tier().is_some());
    let Some(tier) = server.store.disk_tier() else { return };
    let tier_stats = tier.get_stats();
    builder.add_field("disk_size", server.get_config().disk_size).set_metric("disk_limit_bytes", "The limit on the disk tier's file.");
    builder.add_field("disk_used_bytes", tier.get_used_bytes()).set_metric("disk_used_bytes", "The size of the values on disk.").mark_size_sensitive();
    builder.add_field("disk_keys", tier_stats.value_count).set_metric("disk_keys", "Keys whose value is on disk.");
    builder.add_field("disk_demotions", tier_stats.demotion_count).set_metric("disk_demotions_total", "Values demoted to disk.");
    builder.add_field("disk_promotions", tier_stats.promotion_count).set_metric("disk_promotions_total", "Values promoted to memory.");
    builder.add_field("disk_evictions", tier_stats.eviction_count).set_metric("disk_evictions_total", "Keys evicted from the disk tier.");
    builder.add_field("disk_reads", tier_stats.read_count).set_metric("disk_reads_total", "Reads from the disk.");
    builder.add_field("disk_reads_in_place", tier_stats.synchronous_read_count).set_metric("disk_reads_in_place_total", "Synchronous disk reads on a worker thread.");
    builder.add_field("disk_read_bytes", tier_stats.bytes_read).set_metric("disk_read_bytes_total", "Bytes read from the disk.").mark_size_sensitive();
    builder.add_field("disk_written_bytes", tier_stats.bytes_written).set_metric("disk_written_bytes_total", "Bytes written to the disk.").mark_size_sensitive();
    builder.add_field("disk_rewritten_bytes", tier_stats.bytes_rewritten).set_metric("disk_rewritten_bytes_total", "Bytes rewritten by disk compaction.").mark_size_sensitive();
    builder.add_field("disk_read_errors", tier_stats.read_error_count).set_metric("disk_read_errors_total", "Values that were corrupt or unreadable.");
    builder.add_field("disk_write_errors", tier_stats.write_error_count).set_metric("disk_write_errors_total", "Blocks that could not be written.");
}

#[rustfmt::skip]
fn collect_stats_info(server: &ServerState, builder: &mut InfoBuilder) {
    let stats = &server.stats;
    let operation_stats = server.store.get_operation_stats();
    let totals = stats.sum_throughput();
    let rates = stats.compute_rates();
    builder.add_field("total_connections_received", stats.accepted_connection_count.load(Relaxed)).set_metric("connections_total", "Connections that were accepted.");
    builder.add_field("total_commands_processed", totals.command_count).set_metric("commands_processed_total", "Commands that were run.");
    builder.add_field("instantaneous_ops_per_sec", rates.command_count);
    builder.add_field("total_net_input_bytes", totals.received_bytes).set_metric("received_bytes_total", "Bytes read from clients.");
    builder.add_field("total_net_output_bytes", totals.sent_bytes).set_metric("sent_bytes_total", "Bytes written to clients.");
    builder.add_field("instantaneous_input_kbps", rates.received_bytes as f64 / KIB as f64);
    builder.add_field("instantaneous_output_kbps", rates.sent_bytes as f64 / KIB as f64);
    builder.add_field("rejected_connections", stats.rejected_connection_count.load(Relaxed)).set_metric("connections_rejected_total", "Connections that were rejected.");
    builder.add_field("expired_subkeys", operation_stats.expired_field_count).set_metric("expired_fields_total", "Hash fields that expired.");
    builder.add_field("expired_keys", operation_stats.expired_key_count).set_metric("expired_keys_total", "Keys that expired.");
    builder.add_field("evicted_keys", operation_stats.evicted_key_count).set_metric("evicted_keys_total", "Keys evicted to free memory.");
    builder.add_field("evicted_clients", server.events.clients.evicted_client_count.load(Relaxed)).set_metric("evicted_clients_total", "Clients disconnected for their buffer usage.");
    builder.add_field("evicted_scripts", server.scripts.get_stats().evicted_count);
    builder.add_field("keyspace_hits", operation_stats.hit_count).set_metric("hits_total", "Reads that found their key.");
    builder.add_field("keyspace_misses", operation_stats.miss_count).set_metric("misses_total", "Reads that did not find their key.");
    let events = &server.events;
    builder.add_field("pubsub_channels", events.pubsub.count_names(SubscriptionType::Channel)).set_metric("pubsub_channels", "Channels that have a subscriber.");
    builder.add_field("pubsub_patterns", events.pubsub.count_names(SubscriptionType::Pattern)).set_metric("pubsub_patterns", "Patterns that have a subscriber.");
    builder.add_field("pubsubshard_channels", events.pubsub.count_names(SubscriptionType::ShardChannel));
    builder.add_field("latest_fork_usec", 0u64);
    builder.add_field("total_forks", 0u64);
    builder.add_field("tracking_total_keys", events.tracking.count_tracked_keys()).set_metric("tracked_keys", "Keys tracked for client-side caching.");
    builder.add_field("tracking_total_items", events.tracking.count_tracked_items());
    builder.add_field("tracking_total_prefixes", events.tracking.count_prefixes());
    builder.add_field("leases", events.leases.count_leases()).set_metric("leases", "Active leases on missing keys.");
    builder.add_field("total_error_replies", stats.error_reply_count.load(Relaxed));
    builder.add_field("total_unknown_commands", stats.unknown_commands.get_request_count()).set_metric("unknown_commands_total", "Requests and script calls that named an unknown command.");
    let acl_log = server.acl_log.lock();
    builder.add_field("acl_access_denied_auth", acl_log.count_denials("auth")).set_metric("failed_logins_total", "Logins with a wrong name or password.");
    builder.add_field("acl_access_denied_cmd", acl_log.count_denials("command"));
    builder.add_field("acl_access_denied_key", acl_log.count_denials("key"));
    builder.add_field("acl_access_denied_channel", acl_log.count_denials("channel"));
}

fn collect_replication_info(server: &ServerState, builder: &mut InfoBuilder) {
    let cluster = server.cluster.as_deref();
    let primary = cluster.and_then(|cluster| cluster.get_view().find_own_primary().cloned());
    let replica_offset =
        cluster.and_then(|cluster| cluster.get_replica_offset()).filter(|_| primary.is_some());
    builder.add_field("role", if primary.is_some() { "slave" } else { "master" });
    if let Some(primary) = primary {
        builder.add_field("master_host", primary.address.host.to_string());
        builder.add_field("master_port", u64::from(primary.address.port));
        let is_link_up =
            cluster.is_some_and(|cluster| cluster.is_replication_link_up(server.store.clock.get_time_ms()));
        builder.add_field("master_link_status", if is_link_up { "up" } else { "down" });
        builder.add_field("master_sync_in_progress", replica_offset.is_none());
        builder.add_field("slave_read_only", true);
        if let Some(offset) = replica_offset {
            builder.add_field("slave_repl_offset", offset);
        }
    }
    let replicas = cluster.map(|cluster| cluster.replicas.list_replicas()).unwrap_or_default();
    builder.add_field("connected_slaves", replicas.len());
    for (index, replica) in replicas.iter().enumerate() {
        let offset = replica.get_acknowledged_offset();
        let group = builder.add_labeled_group("slave", "replica", index);
        group.add_field("ip", replica.peer.address.host.to_string());
        group.add_field("port", u64::from(replica.peer.address.port));
        group.add_field("state", if offset.is_some() { "online" } else { "send_bulk" });
        group.add_field("offset", offset.unwrap_or(0));
    }
    builder.add_field("master_failover_state", "no-failover");
    builder.add_field("master_replid", server.stats.run_id.clone());
    builder.add_field(
        "master_repl_offset",
        replica_offset.or(cluster.map(|cluster| cluster.replicas.get_offset())).unwrap_or(0),
    );
}

fn collect_cpu_info(_: &ServerState, builder: &mut InfoBuilder) {
    let (user_time, system_time) = read_cpu_time();
    builder
        .add_field("used_cpu_sys", system_time)
        .set_metric("cpu_system_seconds_total", "CPU time in the kernel.");
    builder
        .add_field("used_cpu_user", user_time)
        .set_metric("cpu_user_seconds_total", "CPU time outside the kernel.");
    builder.add_field("used_cpu_sys_children", Duration::ZERO);
    builder.add_field("used_cpu_user_children", Duration::ZERO);
}

#[rustfmt::skip]
fn collect_command_stats(server: &ServerState, builder: &mut InfoBuilder) {
    for command in table::get_all_commands() {
        let totals = server.stats.sum_command_stats(command);
        if totals.call_count + totals.rejected_count == 0 {
            continue;
        }
        let group = builder.add_labeled_group("cmdstat_", "command", command.name);
        group.add_field("calls", totals.call_count).set_metric("command_calls_total", "Calls of each command.");
        group.add_field("usec", InfoValue::Microseconds(totals.total_duration));
        group.add_field("usec_per_call", totals.total_duration.as_secs_f64() * 1e6 / totals.call_count.max(1) as f64);
        group.add_field("rejected_calls", totals.rejected_count).set_metric("command_rejections_total", "Calls rejected before execution.");
        group.add_field("failed_calls", totals.failed_count).set_metric("command_failures_total", "Calls that returned an error.");
    }
}

fn collect_latency_stats(server: &ServerState, builder: &mut InfoBuilder) {
    for command in table::get_all_commands() {
        let Some(histogram) = server.stats.build_command_histogram(command) else { continue };
        let group = builder.add_labeled_group("latency_percentiles_usec_", "command", command.name);
        for (name, fraction) in [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999)] {
            group.add_field(name, histogram.get_percentile(fraction).as_secs_f64() * 1e6);
        }
    }
}

fn collect_error_stats(server: &ServerState, builder: &mut InfoBuilder) {
    for (error_code, error_count) in server.stats.get_error_counts() {
        builder
            .add_labeled_group("errorstat_", "code", error_code)
            .add_field("count", error_count)
            .set_metric("errors_total", "Error replies by their code.");
    }
}

fn collect_keyspace_info(server: &ServerState, builder: &mut InfoBuilder) {
    let database_stats =
        (0..DATABASE_COUNT as u8).map(|database| (database, server.store.get_database_stats(database)));
    for (database, stats) in database_stats.filter(|(_, stats)| stats.key_count > 0) {
        let group = builder.add_labeled_group("db", "db", database);
        group.add_field("keys", stats.key_count).set_metric("keys", "Keys in each database.");
        group
            .add_field("expires", stats.expiring_key_count)
            .set_metric("expiring_keys", "Keys with a TTL in each database.");
        // Parsers require this field. 0 means that there is no estimate.
        group.add_field("avg_ttl", 0u64);
    }
}

fn compute_ratio(numerator: u64, denominator: u64) -> f64 {
    if denominator == 0 { 1.0 } else { numerator as f64 / denominator as f64 }
}

fn format_percentage(part_bytes: usize, total_bytes: usize) -> String {
    format!("{:.2}%", 100.0 * compute_ratio(part_bytes as u64, total_bytes as u64))
}

fn format_byte_size(size_bytes: usize) -> String {
    match size_bytes.max(1).ilog(KIB).min(4) {
        0 => format!("{size_bytes}B"),
        unit_exponent => {
            format!(
                "{:.2}{}",
                size_bytes as f64 / KIB.pow(unit_exponent) as f64,
                ["K", "M", "G", "T"][unit_exponent as usize - 1]
            )
        }
    }
}
