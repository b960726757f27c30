//! The replies to clients in each node state. `scripts/faults` produces these states with real processes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::topology::{NodeStatus, PlannerInput, SlotSet, Topology};
use super::*;
use crate::command::suspension::Resumption;
use crate::command::testing::TestClient;

/// Creates a node that has not joined. Its etcd address is never contacted.
fn create_unjoined_node() -> (TestClient, Arc<ClusterState>) {
    let client = TestClient::with_settings(&[("cluster-etcd", "http://127.0.0.1:1")]);
    let cluster = client.server.cluster.clone().unwrap();
    (client, cluster)
}

/// Creates a member with `slot_state` for every slot. The topology assigns all slots to the primary `other:7000`,
/// which this node replicates if `replica_count` is 1.
fn create_member(slot_state: SlotState, replica_count: usize) -> (TestClient, Arc<ClusterState>) {
    let (client, cluster) = create_unjoined_node();
    let address = NodeAddress { host: "other".into(), port: 7000 };
    let node_id = cluster.get_view().node_id;
    let status = NodeStatus {
        candidate: Some(ClusterNode { id: node_id.clone(), ..ClusterNode::default() }),
        ..NodeStatus::default()
    };
    let planner_input = PlannerInput {
        statuses: [(node_id.clone(), status)].into(),
        replica_count,
        ..PlannerInput::default()
    };
    let topology =
        Topology::with_single_node(ClusterNode { id: "other".into(), address, ..ClusterNode::default() })
            .plan_next(&planner_input);
    cluster.view.send_replace(TopologyView { node_id, topology: Arc::new(topology) });
    cluster.set_slot_states(&SlotSet::all(), slot_state);
    cluster.lease_valid_until_ms.store(client.server.store.clock.get_time_ms() + 60_000, Relaxed);
    (client, cluster)
}

#[test]
fn a_node_that_has_not_joined_serves_no_key_but_lists_itself() {
    let (mut client, cluster) = create_unjoined_node();
    client.assert_transcript(&format!(
        r#"
        GET foo       -> CLUSTERDOWN The cluster is down
        CLUSTER INFO  -> "cluster_state:fail...
        CLUSTER NODES -> "{} 127.0.0.1:6379@0 myself,master - 0 0 0 connected\n"
        "#,
        cluster.get_view().node_id
    ));
}

#[test]
fn asking_does_not_serve_an_importing_slot() {
    create_member(SlotState::Redirect, 0).0.assert_transcript(
        "
        GET foo -> MOVED 12182 other:7000
        ASKING  -> OK
        GET foo -> MOVED 12182 other:7000
        ",
    );
}

#[test]
fn paused_request_is_routed_again_after_the_cutover() {
    for (next_state, expected_reply) in
        [(SlotState::Serve, "OK"), (SlotState::Redirect, "MOVED 12182 other:7000")]
    {
        let (mut client, cluster) = create_member(SlotState::Paused, 0);
        client.assert_transcript("SET foo 1 ->");
        cluster.set_slot_states(&SlotSet::all(), next_state);
        cluster.view.send_modify(|_| {});
        client.assert_transcript(&format!("-> {expected_reply}"));
    }
}

#[test]
fn paused_request_gets_tryagain_after_the_timeout() {
    let (mut client, _) = create_member(SlotState::Paused, 0);
    client.assert_transcript("MGET {foo}a {foo}b ->");
    // Simulates the timeout of the wait.
    client.session.suspended_command.as_mut().unwrap().future = Box::pin(async { Resumption::Restart(None) });
    client.assert_transcript("-> TRYAGAIN Slot 12182 is migrating");
}

#[test]
fn node_stops_serving_when_its_lease_expires() {
    let (mut client, _) = create_member(SlotState::Serve, 0);
    client.assert_transcript(
        r#"
        SET foo 1    -> OK
        wait 60000
        GET foo      -> CLUSTERDOWN The cluster is down
        DBSIZE       -> CLUSTERDOWN The cluster is down
        WAIT 0 0     -> CLUSTERDOWN The cluster is down
        CLUSTER INFO -> "cluster_state:fail...
        "#,
    );
}

#[test]
fn replica_serves_reads_only_while_fresh() {
    let (mut client, cluster) = create_member(SlotState::ServeReads, 1);
    client.assert_transcript(
        r#"
        READONLY -> OK
        ROLE     -> ["slave", "other", 7000, "sync", -1]
        GET foo  -> MOVED 12182 other:7000
        "#,
    );
    *cluster.replication_position.lock() = Some(("other".into(), 9));
    cluster.last_synced_at_ms.store(client.server.store.clock.get_time_ms(), Relaxed);
    cluster.primary_link_id.store(1, Relaxed);
    assert!(client.run_command(&["INFO", "replication"]).contains("master_link_status:up"));
    client.assert_transcript(
        r#"
        ROLE      -> ["slave", "other", 7000, "connected", 9]
        GET foo   -> nil
        SET foo 1 -> MOVED 12182 other:7000
        wait 5000
        ROLE      -> ["slave", "other", 7000, "connect", 9]
        GET foo   -> MOVED 12182 other:7000
        "#,
    );
    assert!(client.run_command(&["INFO", "replication"]).contains("master_link_status:down"));
}
