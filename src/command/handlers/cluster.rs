//! Commands for cluster clients. Only CLUSTER LEAVE changes the topology, which the nodes manage
//! automatically.

use std::fmt::Write;

use super::prelude::*;
use super::scan::{create_key_scan, run_key_scan};
use crate::clients::PeerAddress;
use crate::cluster::{
    ClusterNode, ClusterState, SLOT_COUNT, TopologyView, compute_key_slot, get_announced_address,
};
use crate::command::spec::define_container;

const SCAN_BATCH_KEYS: usize = 4096;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_container("cluster", "Describes the cluster.").with_flags(ALLOW_STALE),
        define_command("cluster|info", 2, NONE, NO_KEYS, handle_cluster_info, "Returns the state of the cluster.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("cluster|myid", 2, NONE, NO_KEYS, handle_cluster_myid, "Returns this node's id."),
        define_command("cluster|myshardid", 2, NONE, NO_KEYS, handle_cluster_myshardid, "Returns the id of this node's shard.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("cluster|keyslot key:string", 3, NONE, NO_KEYS, handle_cluster_keyslot, "Returns a key's hash slot."),
        define_command("cluster|slots", 2, ANY_STATE, NO_KEYS, handle_cluster_slots, "Returns the nodes of each slot range.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("cluster|shards", 2, ANY_STATE, NO_KEYS, handle_cluster_shards, "Returns the slots and nodes of each shard.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("cluster|nodes", 2, NONE, NO_KEYS, handle_cluster_nodes, "Describes every node.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("cluster|replicas node-id", 3, SCRIPT_ADMIN, NO_KEYS, handle_cluster_replicas, "Describes a primary's replicas.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("cluster|slaves node-id", 3, SCRIPT_ADMIN, NO_KEYS, handle_cluster_replicas, "Describes a primary's replicas.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("cluster|countkeysinslot slot:integer", 3, NONE, NO_KEYS, |context| scan_keys_in_slot(context, None), "Counts this node's keys in a slot."),
        define_command("cluster|getkeysinslot slot:integer count", 4, NONE, NO_KEYS, handle_cluster_getkeysinslot, "Returns up to a given number of this node's keys in a slot.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("cluster|leave", 2, ADMIN, NO_KEYS, handle_cluster_leave, "Migrates this node's slots to other nodes, then stops it."),
        define_command("readonly", 1, FAST | ANY_STATE, NO_KEYS, |context| set_replica_reads(context, true), "Enables reads from a replica for this connection.")
            .with_acl_categories(&["connection"]),
        define_command("readwrite", 1, FAST | ANY_STATE, NO_KEYS, |context| set_replica_reads(context, false), "Disables reads from a replica for this connection.")
            .with_acl_categories(&["connection"]),
        define_command("asking", 1, FAST, NO_KEYS, handle_asking, "Has no effect, because slots migrate atomically.")
            .with_acl_categories(&["connection"]),
    ];
    CommandGroup { name: "cluster", acl_category: None, commands }
}

/// Returns the cluster state, or an error in standalone mode. Clients detect the mode by the error's text.
fn require_cluster<'s>(context: &CommandContext<'_, 's>) -> CommandResult<&'s ClusterState> {
    context.server.cluster.as_deref().ok_or(CommandError::other("This instance has cluster support disabled"))
}

/// Returns the announced host of `node`, or else the local address of the caller's connection.
fn resolve_node_host(context: &CommandContext, node: &ClusterNode) -> String {
    match &context.session.client.local_address {
        _ if !node.address.host.is_empty() => node.address.host.clone(),
        PeerAddress::Tcp(local_address) => local_address.ip().to_canonical().to_string(),
        PeerAddress::Unix(_) => "127.0.0.1".into(),
    }
}

/// Returns the primary of `shard_id`, followed by its replicas.
fn collect_shard_nodes(view: &TopologyView, shard_id: u64) -> Vec<&ClusterNode> {
    view.topology.find_primary(shard_id).into_iter().chain(view.topology.iter_replicas(shard_id)).collect()
}

fn handle_cluster_info(context: &mut CommandContext) -> CommandResult {
    let cluster = require_cluster(context)?;
    let view @ TopologyView { topology, .. } = &cluster.get_view();
    let is_available =
        view.find_local_node().is_some() && context.store.get_time_ms() < cluster.lease_valid_until_ms();
    let assigned_slot_count = if topology.spans.is_empty() { 0 } else { SLOT_COUNT };
    let primaries_with_slots =
        topology.iter_primaries().filter(|node| topology.spans.iter().any(|span| span.shard == node.shard));
    let text = format!(
        "cluster_state:{}\r\ncluster_slots_assigned:{assigned_slot_count}\r\ncluster_slots_ok:{assigned_slot_count}\r\n\
         cluster_slots_pfail:0\r\ncluster_slots_fail:0\r\ncluster_known_nodes:{}\r\ncluster_size:{}\r\n\
         cluster_current_epoch:{}\r\ncluster_my_epoch:{}\r\ncluster_slots_moving:{}\r\n",
        if is_available { "ok" } else { "fail" },
        topology.nodes.len(),
        primaries_with_slots.count(),
        topology.epoch,
        view.find_local_node().map_or(0, |_| topology.epoch),
        topology.moves.iter().map(|migration| migration.slots.count_slots()).sum::<usize>(),
    );
    context.reply.write_verbatim_string(b"txt", text);
    Ok(())
}

fn handle_cluster_myid(context: &mut CommandContext) -> CommandResult {
    context.reply.write_bulk(require_cluster(context)?.get_view().node_id);
    Ok(())
}

fn handle_cluster_myshardid(context: &mut CommandContext) -> CommandResult {
    context.reply.write_bulk(format!(
        "{:040x}",
        require_cluster(context)?.get_view().find_local_node().map_or(0, |node| node.shard)
    ));
    Ok(())
}

fn handle_cluster_keyslot(context: &mut CommandContext) -> CommandResult {
    require_cluster(context)?;
    context.reply.write_integer(compute_key_slot(context.args.get_argument(2)).into());
    Ok(())
}

fn handle_cluster_slots(context: &mut CommandContext) -> CommandResult {
    let view = require_cluster(context)?.get_view();
    context.reply.write_array_header(view.topology.iter_slot_ranges().count());
    for (first_slot, last_slot, shard_id) in view.topology.iter_slot_ranges() {
        let shard_nodes = collect_shard_nodes(&view, shard_id);
        context.reply.write_array_header(2 + shard_nodes.len());
        for slot in [first_slot, last_slot] {
            context.reply.write_integer(slot.into());
        }
        for node in shard_nodes {
            context.reply.write_array_header(4);
            context.reply.write_bulk(resolve_node_host(context, node));
            context.reply.write_integer(node.address.port.into());
            context.reply.write_bulk(&node.id);
            context.reply.write_map_header(0);
        }
    }
    Ok(())
}

fn handle_cluster_shards(context: &mut CommandContext) -> CommandResult {
    let cluster = require_cluster(context)?;
    let view = cluster.get_view();
    let is_tls = context.server.get_config().announces_tls();
    context.reply.write_array_header(view.topology.iter_primaries().count());
    for primary in view.topology.iter_primaries() {
        let slot_ranges =
            view.topology.iter_slot_ranges().filter(|&(.., shard_id)| shard_id == primary.shard);
        let slot_bounds: Vec<u16> =
            slot_ranges.flat_map(|(first_slot, last_slot, _)| [first_slot, last_slot]).collect();
        context.reply.write_map_header(2);
        context.reply.write_bulk("slots");
        context.reply.write_array_header(slot_bounds.len());
        slot_bounds.into_iter().for_each(|slot| context.reply.write_integer(slot.into()));
        let shard_nodes = collect_shard_nodes(&view, primary.shard);
        context.reply.write_bulk("nodes");
        context.reply.write_array_header(shard_nodes.len());
        for node in shard_nodes {
            let host = resolve_node_host(context, node);
            let reply = &mut *context.reply;
            // Only the local node's replication offset is available.
            let replication_offset = match (node.id == view.node_id, node.is_primary) {
                (true, true) => cluster.replicas.get_offset(),
                (true, false) => cluster.get_replica_offset().unwrap_or(0),
                (false, _) => 0,
            };
            reply.write_map_header(7);
            for value in ["id", &node.id, if is_tls { "tls-port" } else { "port" }] {
                reply.write_bulk(value);
            }
            reply.write_integer(node.address.port.into());
            let role = if node.is_primary { "master" } else { "replica" };
            for value in ["ip", &host, "endpoint", &host, "role", role, "replication-offset"] {
                reply.write_bulk(value);
            }
            reply.write_integer(replication_offset as i64);
            for value in ["health", "online"] {
                reply.write_bulk(value);
            }
        }
    }
    Ok(())
}

fn format_node_line(context: &CommandContext, view: &TopologyView, node: &ClusterNode) -> String {
    let primary = view.topology.find_primary(node.shard).filter(|_| !node.is_primary);
    let mut line = format!(
        "{} {}:{}@{} {}{} {} 0 0 {} connected",
        node.id,
        resolve_node_host(context, node),
        node.address.port,
        node.bus.port,
        if node.id == view.node_id { "myself," } else { "" },
        if node.is_primary { "master" } else { "slave" },
        primary.map_or("-", |primary| &primary.id),
        view.topology.epoch,
    );
    for (first_slot, last_slot, _) in
        view.topology.iter_slot_ranges().filter(|&(.., shard_id)| node.is_primary && shard_id == node.shard)
    {
        // Writing to a string cannot fail.
        let _ = if first_slot == last_slot {
            write!(line, " {first_slot}")
        } else {
            write!(line, " {first_slot}-{last_slot}")
        };
    }
    line
}

fn handle_cluster_nodes(context: &mut CommandContext) -> CommandResult {
    let view = require_cluster(context)?.get_view();
    // Clients require a line for the queried node, even if it is not in the topology.
    let unlisted_node = view.find_local_node().is_none().then(|| ClusterNode {
        id: view.node_id.clone(),
        address: get_announced_address(&context.server.get_config(), ""),
        is_primary: true,
        ..ClusterNode::default()
    });
    let nodes = view.topology.nodes.iter().chain(&unlisted_node);
    let text: String = nodes.map(|node| format_node_line(context, &view, node) + "\n").collect();
    context.reply.write_verbatim_string(b"txt", text);
    Ok(())
}

fn handle_cluster_replicas(context: &mut CommandContext) -> CommandResult {
    let view = require_cluster(context)?.get_view();
    let node_id = truncate_for_message(context.args.get_argument(2));
    let node = view
        .topology
        .find_node(&node_id)
        .ok_or_else(|| CommandError::other(format!("Unknown node {node_id}")))?;
    if !node.is_primary {
        return Err(CommandError::other("The specified node is not a master"));
    }
    let lines: Vec<_> = view
        .topology
        .iter_replicas(node.shard)
        .map(|replica| format_node_line(context, &view, replica))
        .collect();
    context.reply.write_bulk_array(lines);
    Ok(())
}

fn handle_cluster_getkeysinslot(context: &mut CommandContext) -> CommandResult {
    require_cluster(context)?;
    let max_key_count = usize::try_from(parse::parse_i64(context.args.get_argument(3))?);
    scan_keys_in_slot(
        context,
        Some(max_key_count.map_err(|_| CommandError::other("Invalid slot or number of keys"))?),
    )
}

/// Replies with up to `max_key_count` keys of a slot, or with their count if it is `None`. Scans the
/// database, because there is no index by slot.
fn scan_keys_in_slot(context: &mut CommandContext, max_key_count: Option<usize>) -> CommandResult {
    require_cluster(context)?;
    let slot =
        u16::try_from(parse::parse_i64(context.args.get_argument(2))?).ok().filter(|&slot| slot < SLOT_COUNT);
    let slot = slot.ok_or(CommandError::other(
        max_key_count.map_or("Invalid slot", |_| "Invalid slot or number of keys"),
    ))?;
    let key_scan = create_key_scan(context, move |key, _| compute_key_slot(key) == slot);
    run_key_scan(context, key_scan, SCAN_BATCH_KEYS, max_key_count.unwrap_or(0), move |reply, matches, _| {
        match max_key_count {
            Some(max_count) => matches.write_keys(reply, max_count),
            None => reply.write_count(matches.key_count),
        }
    })
}

fn handle_cluster_leave(context: &mut CommandContext) -> CommandResult {
    require_cluster(context)?.request_leave().map_err(CommandError::other)?;
    context.reply.write_ok();
    Ok(())
}

fn set_replica_reads(context: &mut CommandContext, allows_replica_reads: bool) -> CommandResult {
    handle_asking(context).inspect(|()| context.session.allows_replica_reads = allows_replica_reads)
}

fn handle_asking(context: &mut CommandContext) -> CommandResult {
    require_cluster(context)?;
    context.reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::TestClient;

    #[test]
    fn single_node_serves_all_slots() {
        TestClient::with_settings(&[
            ("cluster", "yes"),
            ("cluster-announce-ip", "cache"),
            ("cluster-announce-port", "7000"),
        ])
        .assert_transcript(
            r#"
            CLUSTER KEYSLOT foo             -> 12182
            CLUSTER SLOTS                   -> [[0, 16383, ["cache", 7000, ...
            CLUSTER INFO                    -> "cluster_state:ok\r\ncluster_slots_assigned:16384...
            MSET {foo}a 1 {foo}b 2          -> OK
            CLUSTER COUNTKEYSINSLOT 12182   -> 2
            CLUSTER GETKEYSINSLOT 12182 1   -> ["{foo}...
            CLUSTER GETKEYSINSLOT 16384 1   -> ERR Invalid slot or number of keys
            CLUSTER LEAVE                   -> ERR no other primary is available for slot migration
            READONLY                        -> OK
            SELECT 0                        -> OK
            SELECT 1                        -> ERR SELECT is not allowed in cluster mode
            MOVE a 1                        -> ERR MOVE is not allowed in cluster mode
            SORT list BY weight:*           -> ERR A pattern in the BY option of SORT is not allowed in cluster mode
            SWAPDB 0 1                      -> ERR SWAPDB is not allowed in cluster mode
            COPY {foo}a {foo}c DB 1         -> ERR Copying to another database is not allowed in cluster mode
        "#,
        );
    }

    #[test]
    fn cross_slot_requests_and_transactions_are_rejected() {
        TestClient::with_settings(&[("cluster", "yes")]).assert_transcript(
            r#"
            MGET a b              -> CROSSSLOT Keys in request don't hash to the same slot
            EVAL "return 1" 2 a b -> CROSSSLOT...
            MULTI                 -> OK
            SET a 1               -> QUEUED
            SET b 1               -> QUEUED
            EXEC                  -> CROSSSLOT...
            EXISTS a              -> 0
        "#,
        );
    }
}
