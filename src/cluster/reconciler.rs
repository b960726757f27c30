//! Applies each new topology to this node: the keys to keep, the slots to serve, and the streams to send.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tracing::info;

use super::replication::{IncomingStream, OutgoingStream, run_sender};
use crate::cluster::state::{ClusterState, SlotState, TopologyView};
use crate::cluster::threads::ClusterContext;
use crate::cluster::topology::{ClusterNode, SlotMigration, SlotSet, compute_key_slot};
use crate::notify::WakeReason;
use crate::store::LibraryChange;

const PURGE_BATCH_KEYS: usize = 512;

#[derive(Default)]
pub struct TopologyReconciler {
    /// Held during every key change that does not come from a client.
    pub(super) slot_state: tokio::sync::Mutex<LocalSlotState>,
    /// The migrations whose slots are paused on this node.
    paused_migration_ids: Mutex<Vec<u64>>,
}

#[derive(Default)]
pub struct LocalSlotState {
    /// The slots that may have keys on this node.
    pub occupied_slots: SlotSet,
    /// The incoming streams, by migration id. The primary's stream has the key `None`.
    pub incoming_streams: HashMap<Option<u64>, IncomingStream>,
    /// Migrations are rejected until this time, because the keys of the last one did not fit.
    pub reject_migrations_until_ms: u64,
}

impl LocalSlotState {
    pub fn flush_all_keys(&mut self, context: &ClusterContext) {
        let mut store = context.store.lock_background_context();
        store.lock_all_workers();
        *context.cluster.replication_position.lock() = None;
        context.cluster.last_synced_at_ms.store(0, Relaxed);
        context.events.handle_database_flush(None);
        store.flush_all_databases();
        context.executor.replay_library_change(&mut store, &LibraryChange::Flush);
        *self = Self::default();
    }

    /// Deletes the keys of `slots`, which no client may be able to write on this node.
    pub async fn purge_slots(&mut self, context: &ClusterContext, slots: &SlotSet) {
        let mut cursor = slots.iter().any(|slot| self.occupied_slots.contains(slot)).then_some(0);
        while let Some(start_cursor) = cursor {
            {
                let mut store = context.store.lock_background_context();
                let mut purged_keys = Vec::new();
                let next_cursor = store.scan_keys(0, start_cursor, PURGE_BATCH_KEYS, |key, _| {
                    if slots.contains(compute_key_slot(key)) {
                        purged_keys.push(key.to_vec());
                    }
                });
                for key_name in purged_keys {
                    store.remove_key(store.hash_key(0, &key_name));
                    store.unlock_keys();
                }
                cursor = (next_cursor != 0).then_some(next_cursor);
            }
            context.cluster.replicas.apply_backpressure().await;
        }
        self.occupied_slots.remove(slots);
    }
}

pub async fn run_reconciler(context: &Arc<ClusterContext>) {
    let mut view_receiver = context.latest_view.subscribe();
    let mut senders = Vec::new();
    view_receiver.mark_changed();
    while view_receiver.changed().await.is_ok() {
        let mut slot_state = context.reconciler.slot_state.lock().await;
        let old_view = context.cluster.get_view();
        let new_view = view_receiver.borrow_and_update().clone();
        if can_retain_keys(&old_view, &new_view) {
            slot_state
                .purge_slots(
                    context,
                    &new_view.topology.select_slots(|range| range.created_epoch > old_view.topology.epoch),
                )
                .await;
        } else {
            install_view(context, &new_view, |_| {});
            update_senders(context, &TopologyView::default(), &mut senders);
            slot_state.flush_all_keys(context);
        }
        let is_current = |id: &u64| new_view.topology.moves.iter().any(|migration| migration.id == *id);
        context.sealed_migration_ids.lock().retain(is_current);
        context.reconciler.paused_migration_ids.lock().retain(is_current);
        slot_state.incoming_streams.retain(|migration_id, _| {
            migration_id.as_ref().map_or(new_view.find_own_primary().is_some(), is_current)
        });

        let mut own_slots = new_view
            .find_local_node()
            .map(|node| new_view.topology.get_shard_slots(node.shard))
            .unwrap_or_default();
        let own_state =
            if new_view.find_own_primary().is_some() { SlotState::ServeReads } else { SlotState::Serve };
        install_view(context, &new_view, |cluster| {
            cluster.set_slot_states(&own_slots, own_state);
            for migration in &new_view.topology.moves {
                if context.reconciler.paused_migration_ids.lock().contains(&migration.id) {
                    cluster.set_slot_states(&migration.slots, SlotState::Paused);
                }
            }
        });
        slot_state.occupied_slots.add(&own_slots);
        log_role_change(&old_view, &new_view);
        update_senders(context, &new_view, &mut senders);
        context.cluster.publish_queue.update_peers(&context.bus, &new_view);
        // Wake all blocked clients, so that those whose slots have moved are redirected.
        for client in context.events.clients.filter_clients(|_| true) {
            context.events.waiters.unblock_client(client.id, WakeReason::KeyReady);
        }
        if own_state == SlotState::Serve {
            for migration in
                new_view.topology.moves.iter().filter(|migration| migration.to == new_view.node_id)
            {
                own_slots.add(&migration.slots);
            }
            let mut foreign_slots = slot_state.occupied_slots.clone();
            foreign_slots.remove(&own_slots);
            // A purge takes seconds in a large store, so a new topology interrupts it: requests may be waiting.
            tokio::select! {
                () = slot_state.purge_slots(context, &foreign_slots) => {}
                Ok(()) = view_receiver.changed() => view_receiver.mark_changed(),
            }
        }
    }
}

/// Returns true if the node stays in its shard, and either is its primary or replicates the same primary.
fn can_retain_keys(old_view: &TopologyView, new_view: &TopologyView) -> bool {
    let get_membership =
        |view: &TopologyView| view.find_local_node().map(|node| (node.id.clone(), node.shard));
    let is_same_primary = |primary: &ClusterNode| {
        old_view.find_own_primary().is_some_and(|old_primary| old_primary.id == primary.id)
    };
    get_membership(old_view) == get_membership(new_view)
        && new_view.find_own_primary().is_none_or(is_same_primary)
}

/// Publishes `view` between two commands. `assign_slots` sets the state of the slots that are not redirected.
fn install_view(context: &ClusterContext, view: &TopologyView, assign_slots: impl FnOnce(&ClusterState)) {
    let mut store = context.store.lock_background_context();
    store.lock_all_workers();
    context.cluster.set_slot_states(&SlotSet::all(), SlotState::Redirect);
    assign_slots(&context.cluster);
    context.cluster.view.send_replace(view.clone());
}

/// Pauses the slots of `migration` on its source or target, or resumes them on its source, between two commands.
pub fn set_migration_paused(context: &ClusterContext, migration: &SlotMigration, is_paused: bool) {
    let mut paused_ids = context.reconciler.paused_migration_ids.lock();
    if paused_ids.contains(&migration.id) != is_paused {
        paused_ids.retain(|&id| id != migration.id);
        if is_paused {
            paused_ids.push(migration.id);
        }
        let mut store = context.store.lock_background_context();
        store.lock_all_workers();
        context
            .cluster
            .set_slot_states(&migration.slots, if is_paused { SlotState::Paused } else { SlotState::Serve });
        context.cluster.view.send_modify(|_| {});
    }
}

fn update_senders(
    context: &Arc<ClusterContext>,
    view: &TopologyView,
    senders: &mut Vec<(Arc<OutgoingStream>, AbortHandle)>,
) {
    let topology = &view.topology;
    let replica_tracker = &context.cluster.replicas;
    let replicas = view
        .find_local_node()
        .filter(|node| node.is_primary)
        .into_iter()
        .flat_map(|node| topology.iter_replicas(node.shard));
    let migrations = topology.moves.iter().filter(|migration| migration.from == view.node_id);
    let mut required_streams: Vec<(&ClusterNode, Option<&SlotMigration>)> = (replicas
        .map(|replica| (replica, None)))
    .chain(migrations.filter_map(|migration| Some((topology.find_node(&migration.to)?, Some(migration)))))
    .collect();
    senders.retain(|(stream, task)| {
        let stream_index = required_streams.iter().position(|&(peer, migration)| {
            peer.id == stream.peer.id && migration == stream.migration.as_ref()
        });
        if stream_index.is_none() {
            task.abort();
            replica_tracker.close_stream(stream);
        }
        stream_index.map(|index| required_streams.swap_remove(index)).is_some()
    });
    for (peer, migration) in required_streams {
        let stream = replica_tracker.open_stream(&context.store, peer.clone(), migration.cloned());
        senders.push((
            Arc::clone(&stream),
            tokio::spawn(run_sender(Arc::clone(context), stream)).abort_handle(),
        ));
    }
}

fn log_role_change(old_view: &TopologyView, new_view: &TopologyView) {
    let describe_role = |view: &TopologyView| match (view.find_local_node(), view.find_own_primary()) {
        (None, _) => "not a member".into(),
        (_, Some(primary)) => format!("a replica of {}", primary.address),
        (Some(node), None) => {
            format!("the primary of {} slots", view.topology.get_shard_slots(node.shard).count_slots())
        }
    };
    if describe_role(old_view) != describe_role(new_view) {
        info!(epoch = new_view.topology.epoch, "this node is {}", describe_role(new_view));
    }
}
