//! The routing stage: in a cluster, checks that this node holds a lease and serves the request's slot.

use std::sync::Arc;

use super::{Dispatcher, Interruption, Request};
use crate::cluster::{ClusterState, SlotState, compute_key_slot};
use crate::command::error::{CommandError, RouteError};
use crate::command::request_keys::{iter_commands, iter_keys};
use crate::command::spec::CommandFlags;
use crate::command::suspension::{CommandWait, WaitReason};

#[inline(always)]
pub(super) fn route_request(dispatcher: &mut Dispatcher, request: &Request) -> Result<(), Interruption> {
    match &dispatcher.server.cluster {
        Some(cluster) => route_in_cluster(dispatcher, cluster, request),
        None => Ok(()),
    }
}

/// A request for a migrating slot waits once for the migration to end. If the slot is still migrating when
/// `request` resumes, it fails with `TRYAGAIN`.
#[inline(never)]
fn route_in_cluster(
    dispatcher: &mut Dispatcher,
    cluster: &Arc<ClusterState>,
    request: &Request,
) -> Result<(), Interruption> {
    let is_queued = dispatcher.session.should_queue(request.command);
    if request.command.flags.contains(CommandFlags::EXCLUSIVE) && !is_queued {
        // Slot states can change while this waits for the other workers, so it must precede the check.
        dispatcher.store.lock_all_workers();
    }
    let has_waited =
        request.resumed_from.is_some_and(|suspended| matches!(suspended.reason, WaitReason::SlotMigration));
    match check_route(dispatcher, cluster, request) {
        Ok(()) => Ok(()),
        // EXEC checks the slot again.
        Err(RouteError::Migrating { .. }) if is_queued => Ok(()),
        Err(RouteError::Migrating { slot }) if !has_waited && !dispatcher.is_nested => {
            let cluster = Arc::clone(cluster);
            let future = async move { cluster.wait_for_slot_unpaused(slot).await };
            Err(Interruption::Suspended(CommandWait::new(WaitReason::SlotMigration, future)))
        }
        Err(error) => Err(CommandError::from(error).into()),
    }
}

fn check_route(dispatcher: &Dispatcher, cluster: &ClusterState, request: &Request) -> Result<(), RouteError> {
    let Request { command, args, .. } = *request;
    let session = &*dispatcher.session;
    let mut slot = None;
    iter_keys(iter_commands(session, command, args), session.database).try_for_each(|key| {
        let key_slot = compute_key_slot(key.name);
        if *slot.get_or_insert(key_slot) == key_slot { Ok(()) } else { Err(RouteError::CrossSlot) }
    })?;
    let may_write = || iter_commands(session, command, args).any(|(command, _)| command.may_write());
    if slot.is_none() && !command.flags.intersects(CommandFlags::READ | CommandFlags::WRITE) {
        return Ok(());
    }
    let now_ms = dispatcher.store.get_time_ms();
    if now_ms >= cluster.lease_valid_until_ms() {
        return Err(RouteError::ClusterDown);
    }
    let Some(slot) = slot else {
        let is_replica_write = may_write() && cluster.get_view().find_own_primary().is_some();
        return if is_replica_write { Err(RouteError::ReadOnlyReplica) } else { Ok(()) };
    };
    match cluster.get_slot_state(slot) {
        SlotState::Serve => Ok(()),
        SlotState::Paused => Err(RouteError::Migrating { slot }),
        SlotState::ServeReads
            if session.allows_replica_reads && !may_write() && cluster.is_replica_fresh(now_ms) =>
        {
            Ok(())
        }
        _ if session.is_in_script => Err(RouteError::NonLocalScriptKey),
        _ => Err(match cluster.get_view().topology.find_slot_owner(slot) {
            Some(owner) => RouteError::Moved { slot, address: owner.address.to_string().into() },
            None => RouteError::ClusterDown,
        }),
    }
}
