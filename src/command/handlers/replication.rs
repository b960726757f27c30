//! ROLE and WAIT, and MODULE LIST, which returns an empty list because modules are not supported.

use std::future::pending;
use std::time::Duration;

use super::prelude::*;
use crate::command::CommandContinuation;
use crate::command::RouteError;
use crate::command::spec::define_container;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("role", 1, FAST | DANGEROUS | NO_SCRIPT | ANY_STATE, NO_KEYS, handle_role, "Returns the server's replication role: primary or replica.")
            .with_acl_categories(&["admin"]),
        define_command("wait numreplicas:integer milliseconds", 3, BLOCKING, NO_KEYS, handle_wait, "Blocks until replicas acknowledge all earlier writes.")
            .with_tips(&[ALL_SHARDS, MIN_REPLY])
            .with_acl_categories(&["connection"]).with_group("generic"),
        define_container("module", "Inspects modules."),
        define_command("module|list", 2, ADMIN, NO_KEYS, handle_module_list, "Returns an empty list, because modules are not supported.")
            .with_tips(&[UNORDERED]),
    ];
    CommandGroup { name: "server", acl_category: None, commands }
}

fn handle_role(context: &mut CommandContext) -> CommandResult {
    let cluster = context.server.cluster.as_deref();
    let reply = &mut *context.reply;
    if let Some(cluster) = cluster
        && let Some(primary) = cluster.get_view().find_own_primary()
    {
        let replication_offset = cluster.get_replica_offset();
        reply.write_array_header(5);
        reply.write_bulk("slave");
        reply.write_bulk(&primary.address.host);
        reply.write_integer(primary.address.port.into());
        reply.write_bulk(match replication_offset {
            Some(_) if cluster.is_replication_link_up(context.store.get_time_ms()) => "connected",
            Some(_) => "connect",
            None => "sync",
        });
        reply.write_integer(replication_offset.map_or(-1, |replication_offset| replication_offset as i64));
        return Ok(());
    }
    let replicas = cluster.map(|cluster| cluster.replicas.list_replicas()).unwrap_or_default();
    reply.write_array_header(3);
    reply.write_bulk("master");
    reply.write_integer(cluster.map_or(0, |cluster| cluster.replicas.get_offset() as i64));
    reply.write_array_header(replicas.len());
    for replica in replicas {
        let address = &replica.peer.address;
        let replication_offset = replica.get_acknowledged_offset().unwrap_or(0);
        reply.write_bulk_array([
            address.host.clone(),
            address.port.to_string(),
            replication_offset.to_string(),
        ]);
    }
    Ok(())
}

/// `WAIT replica_count timeout_ms`
fn handle_wait(context: &mut CommandContext) -> CommandResult {
    let required_replica_count = parse::parse_i64(&context.args[1])?;
    let timeout_ms = parse::parse_timeout_ms(&context.args[2])?;
    let cluster = context.server.cluster.clone();
    if cluster.as_ref().is_some_and(|cluster| cluster.get_view().find_own_primary().is_some()) {
        return Err(CommandError::other("WAIT cannot be used with replica instances."));
    }
    let replication_offset = cluster.as_ref().map_or(0, |cluster| cluster.replicas.get_offset());
    let write_reply = move |context: &mut CommandContext| {
        let replica_count = match &context.server.cluster {
            // The node's lease has expired, so a replica that lacks the caller's writes may already be promoted.
            Some(cluster) if context.store.get_time_ms() >= cluster.lease_valid_until_ms() => {
                return Err(RouteError::ClusterDown.into());
            }
            Some(cluster) => cluster.replicas.count_replicas_at_offset(replication_offset),
            None => 0,
        };
        context.reply.write_count(replica_count);
        Ok(())
    };
    if required_replica_count <= 0 || context.is_nested {
        return write_reply(context);
    }
    context.suspend_command(async move {
        let replication_future = async {
            match cluster {
                Some(cluster) => {
                    cluster
                        .replicas
                        .wait_for_offset(replication_offset, required_replica_count as usize)
                        .await
                }
                None => pending().await,
            }
        };
        let timeout = if timeout_ms == 0 { Duration::MAX } else { Duration::from_millis(timeout_ms) };
        // The reply is the replica count whether or not the timeout elapses.
        let _ = tokio::time::timeout(timeout, replication_future).await;
        Box::new(write_reply) as CommandContinuation
    })
}

fn handle_module_list(context: &mut CommandContext) -> CommandResult {
    context.reply.write_array_header(0);
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn standalone_server_reports_primary_role_without_replicas() {
        assert_transcript(
            r#"
            ROLE            -> ["master", 0, []]
            WAIT 0 0        -> 0
            WAIT 1 -1       -> ERR timeout is negative
            CLUSTER SLOTS   -> ERR This instance has cluster support disabled
            MODULE LIST     -> []
        "#,
        );
    }
}
