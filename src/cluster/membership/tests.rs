//! Every call of `run_for` also asserts that no slot has two serving primaries.

use super::simulation::{EtcdData, Simulation};
use crate::cluster::topology::NodeId;

fn start_cluster(seed: u64, node_count: u16, replica_count: usize) -> Simulation {
    let mut simulation = Simulation::new(seed, replica_count);
    for port in 0..node_count {
        simulation.start_node(port);
    }
    wait_for_convergence(&mut simulation);
    simulation
}

fn wait_for_convergence(simulation: &mut Simulation) {
    for _ in 0..60 {
        simulation.run_for(1_000);
        if simulation.is_converged() {
            return;
        }
    }
    panic!("seed {}: no convergence within 60 s", simulation.seed);
}

fn get_node_ids(simulation: &Simulation) -> Vec<NodeId> {
    simulation.processes.values().map(|process| process.view.node_id.clone()).collect()
}

fn find_slot_owner(simulation: &Simulation) -> u64 {
    let owner = simulation.etcd.topology.find_slot_owner(0).unwrap();
    *simulation.processes.iter().find(|(_, process)| process.view.node_id == owner.id).unwrap().0
}

fn assert_available_for(simulation: &mut Simulation, duration_ms: u64) {
    for _ in 0..duration_ms / 20 {
        simulation.run_for(20);
        assert_eq!(simulation.get_served_slots(), u64::MAX, "at {} ms", simulation.now_ms);
    }
}

fn inject_random_fault(simulation: &mut Simulation, backup: &mut EtcdData) {
    let process_id = *simulation.rng.choice(simulation.processes.keys()).unwrap();
    let duration_ms = simulation.rng.u64(600..9_000);
    let end_ms = simulation.now_ms + duration_ms;
    let process = simulation.processes.get_mut(&process_id).unwrap();
    match simulation.rng.u8(..12) {
        0 => simulation.restart_etcd(duration_ms, None),
        1 => simulation.restart_etcd(duration_ms / 4 + 600, Some(EtcdData::default())),
        2 => simulation.restart_etcd(duration_ms / 4 + 600, Some(backup.clone())),
        3 => backup.clone_from(&simulation.etcd),
        4 => simulation.etcd_lossy_until_ms = end_ms,
        5 => process.paused_until_ms = end_ms,
        6 => process.etcd_blocked_until_ms = end_ms,
        7 => process.partitioned_until_ms = end_ms,
        8 | 9 => {
            process.etcd_blocked_until_ms = end_ms;
            process.partitioned_until_ms = end_ms;
        }
        10 => simulation.restart_node(process_id),
        // The first node never leaves, as the last primary may not.
        _ => {
            process.status.is_leaving =
                process.view.topology.nodes.iter().skip(1).any(|node| node.id == process.view.node_id)
        }
    }
}

/// `SIMULATION_SEEDS=5000 cargo test random_faults` runs more seeds.
#[test]
fn random_faults_never_cause_two_primaries_for_a_slot_and_the_cluster_converges() {
    let seed_count = std::env::var("SIMULATION_SEEDS").map_or(24, |count| count.parse().unwrap());
    let mut exempt_count = 0;
    for seed in 0..seed_count {
        let mut simulation = start_cluster(seed, 2 + seed as u16 % 4, seed as usize % 3);
        let mut backup = simulation.etcd.clone();
        for _ in 0..16 {
            inject_random_fault(&mut simulation, &mut backup);
            let delay_ms = simulation.rng.u64(..5_000);
            simulation.run_for(delay_ms);
        }
        simulation.run_for(9_000);
        wait_for_convergence(&mut simulation);
        exempt_count += u64::from(simulation.is_split_possible);
    }
    println!("{exempt_count} of {seed_count} seeds reached the documented exception");
    assert!(exempt_count <= seed_count / 4, "the exception hides too many seeds: {exempt_count}");
}

#[test]
fn every_slot_is_served_through_an_outage_a_data_loss_and_a_restore_of_etcd() {
    for node_count in [1, 4] {
        let mut simulation = start_cluster(1, node_count, 1);
        let backup = simulation.etcd.clone();
        simulation.restart_node(find_slot_owner(&simulation));
        wait_for_convergence(&mut simulation);
        let expected_ids = get_node_ids(&simulation);
        for etcd_backup in [None, Some(EtcdData::default()), Some(backup)] {
            simulation.restart_etcd(10_000, etcd_backup);
            assert_available_for(&mut simulation, 20_000);
            assert!(simulation.is_converged());
            assert_eq!(get_node_ids(&simulation), expected_ids);
        }
    }
}

#[test]
fn a_node_started_during_etcd_data_loss_joins_the_existing_members() {
    for seed in 0..4 {
        let mut simulation = start_cluster(seed, 1, 0);
        let backup = if seed < 2 { simulation.etcd.clone() } else { EtcdData::default() };
        let original_primary_id = find_slot_owner(&simulation);
        simulation.start_node(1);
        wait_for_convergence(&mut simulation);
        simulation.restart_node(original_primary_id);
        wait_for_convergence(&mut simulation);
        let expected_ids = get_node_ids(&simulation);
        simulation.restart_etcd(2_000, Some(backup));
        simulation.run_for(2_000);
        simulation.start_node(2);
        wait_for_convergence(&mut simulation);
        assert_eq!(get_node_ids(&simulation)[..2], expected_ids);
        assert!(!simulation.is_split_possible);
    }
}

#[test]
fn a_replaced_primary_does_not_serve_from_a_backup_that_still_lists_it() {
    for seed in 0..8 {
        let mut simulation = start_cluster(seed, 2, 1);
        let backup = simulation.etcd.clone();
        let old_primary_id = find_slot_owner(&simulation);
        let process = simulation.processes.get_mut(&old_primary_id).unwrap();
        process.etcd_blocked_until_ms = simulation.now_ms + 10_000;
        process.partitioned_until_ms = simulation.now_ms + 20_000;
        simulation.run_for(10_000);
        let new_primary_id = find_slot_owner(&simulation);
        assert_ne!(new_primary_id, old_primary_id);
        simulation.restart_etcd(2_000, Some(backup));
        wait_for_convergence(&mut simulation);
        assert_eq!(find_slot_owner(&simulation), new_primary_id);
        assert!(!simulation.is_split_possible);
    }
}

#[test]
fn a_joining_node_does_not_replace_members_that_serve_without_etcd() {
    let mut simulation = start_cluster(1, 2, 0);
    let expected_ids = get_node_ids(&simulation);
    for process in simulation.processes.values_mut() {
        process.etcd_blocked_until_ms = simulation.now_ms + 15_000;
    }
    simulation.start_node(2);
    assert_available_for(&mut simulation, 15_000);
    wait_for_convergence(&mut simulation);
    assert_eq!(get_node_ids(&simulation)[..2], expected_ids);
}

#[test]
fn a_paused_single_node_does_not_resume_serving_after_it_was_replaced() {
    for seed in 0..8 {
        let mut simulation = start_cluster(seed, 1, 0);
        let paused_process = simulation.processes.values_mut().next().unwrap();
        paused_process.paused_until_ms = simulation.now_ms + 10_000;
        paused_process.etcd_blocked_until_ms = simulation.now_ms + 15_000;
        simulation.start_node(1);
        simulation.run_for(9_000);
        // The exception does not apply to a node without peers.
        simulation.is_split_possible = false;
        simulation.run_for(6_000);
        wait_for_convergence(&mut simulation);
    }
}

#[test]
fn members_do_not_serve_on_peer_leases_after_an_admission_whose_response_was_lost() {
    for seed in 0..4 {
        let mut simulation = start_cluster(seed, 2, 0);
        simulation.etcd_lossy_until_ms = u64::MAX;
        simulation.start_node(2);
        while simulation.etcd.topology.nodes.len() < 3 {
            simulation.run_for(1);
        }
        simulation.etcd_lossy_until_ms = 0;
        for process in simulation.processes.values_mut().take(2) {
            process.etcd_blocked_until_ms = simulation.now_ms + 15_000;
            process.partitioned_until_ms = simulation.now_ms + 15_000;
        }
        simulation.run_for(14_000);
        assert_eq!(simulation.etcd.topology.nodes.len(), 1, "the admitted node replaces both");
        wait_for_convergence(&mut simulation);
        assert!(!simulation.is_split_possible);
    }
}

#[test]
fn a_rejected_password_is_retried_with_backoff_and_logged_once() {
    let mut simulation = Simulation::new(1, 0);
    simulation.is_password_rejected = true;
    let process_id = simulation.start_node(0);
    simulation.run_for(60_000);
    // The delays are 0.5, 1, 2 and 4 s, and then 8 s.
    assert_eq!(simulation.etcd_request_count, 11);
    assert_eq!(simulation.processes[&process_id].warnings.len(), 1);
    simulation.is_password_rejected = false;
    wait_for_convergence(&mut simulation);
}

#[test]
fn rejected_members_restore_the_topology_before_a_new_node_bootstraps() {
    // The durations cover every offset within the longest retry delay.
    for seed in 0..16 {
        let mut simulation = start_cluster(seed, 3, 0);
        let (cluster_id, node_ids) = (simulation.etcd.topology.cluster_id.clone(), get_node_ids(&simulation));
        simulation.restart_etcd(600, Some(EtcdData::default()));
        simulation.is_password_rejected = true;
        simulation.run_for(20_000 + seed * 500);
        simulation.is_password_rejected = false;
        simulation.start_node(3);
        wait_for_convergence(&mut simulation);
        assert_eq!(simulation.etcd.topology.cluster_id, cluster_id, "seed {seed}");
        assert_eq!(get_node_ids(&simulation)[..3], node_ids, "seed {seed}");
    }
}
