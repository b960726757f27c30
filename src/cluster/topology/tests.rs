use super::*;

struct TestCluster {
    topology: Topology,
    planner_input: PlannerInput,
    started_node_count: usize,
}

impl TestCluster {
    fn new(replica_count: usize) -> Self {
        Self {
            topology: Topology::default(),
            planner_input: PlannerInput { replica_count, ..PlannerInput::default() },
            started_node_count: 0,
        }
    }

    fn start_node(&mut self, machine_index: usize) {
        self.started_node_count += 1;
        let node = ClusterNode {
            id: format!("{:03}", self.started_node_count),
            machine: machine_index.to_string(),
            ..ClusterNode::default()
        };
        self.planner_input
            .statuses
            .insert(node.id.clone(), NodeStatus { candidate: Some(node), ..NodeStatus::default() });
    }

    fn kill_node(&mut self, node_id: &str) {
        self.planner_input.statuses.remove(node_id);
        self.planner_input.dead_ids.push(node_id.into());
    }

    fn seal_migrations(&mut self, mut predicate: impl FnMut() -> bool) {
        for migration in self.topology.moves.iter().filter(|_| predicate()) {
            self.planner_input
                .statuses
                .entry(migration.from.clone())
                .and_modify(|status| status.sealed_migration_ids.push(migration.id));
        }
    }

    /// Asserts the invariants of a topology change. Returns false if the planner changed nothing.
    fn apply_plan(&mut self) -> bool {
        let (old_topology, mut new_topology) = (&self.topology, self.topology.plan_next(&self.planner_input));
        if new_topology == *old_topology {
            return false;
        }
        new_topology.epoch += 1;
        let recreated_slots = new_topology.select_slots(|range| range.created_epoch == new_topology.epoch);
        for slot in (0..SLOT_COUNT).step_by(61).filter(|_| !new_topology.nodes.is_empty()) {
            let owner = new_topology.find_slot_owner(slot).expect("every slot has an owner");
            let Some(old_owner) =
                old_topology.find_slot_owner(slot).filter(|old_owner| old_owner.id != owner.id)
            else {
                continue;
            };
            if self.planner_input.dead_ids.contains(&old_owner.id) {
                let was_replica =
                    old_topology.find_node(&owner.id).is_some_and(|node| node.shard == old_owner.shard);
                assert_ne!(
                    was_replica,
                    recreated_slots.contains(slot),
                    "a slot is inherited or starts empty"
                );
            } else {
                let migration = old_topology
                    .moves
                    .iter()
                    .find(|migration| migration.slots.contains(slot))
                    .expect("a migration has the slot");
                assert!(
                    migration.to == owner.id
                        && self.planner_input.statuses[&old_owner.id]
                            .sealed_migration_ids
                            .contains(&migration.id)
                );
            }
        }
        for node in &new_topology.nodes {
            assert_eq!(
                new_topology.iter_primaries().filter(|primary| primary.shard == node.shard).count(),
                1
            );
        }
        self.planner_input.statuses.values_mut().for_each(|status| status.candidate = None);
        self.topology = new_topology;
        true
    }

    /// Returns the number of migrated slots.
    fn run_until_balanced(&mut self) -> usize {
        let mut migrated_count = 0;
        self.seal_migrations(|| true);
        while self.apply_plan() {
            migrated_count +=
                self.topology.moves.iter().map(|migration| migration.slots.count_slots()).sum::<usize>();
            self.seal_migrations(|| true);
        }
        let remaining_primaries = self.topology.iter_primaries().filter(|node| !node.is_leaving);
        let slot_counts: Vec<_> =
            remaining_primaries.map(|node| self.topology.get_shard_slots(node.shard).count_slots()).collect();
        assert!(
            slot_counts
                .iter()
                .all(|slot_count| slot_count.abs_diff(usize::from(SLOT_COUNT) / slot_counts.len()) <= 1),
            "{slot_counts:?}"
        );
        migrated_count
    }
}

#[test]
fn slot_ownership_changes_only_by_a_sealed_migration_or_a_node_failure() {
    for seed in 0..12 {
        let (mut rng, mut cluster) = (fastrand::Rng::with_seed(seed), TestCluster::new(seed as usize % 3));
        for _ in 0..40 {
            let selected_id = rng.choice(&cluster.topology.nodes).map(|node| node.id.clone());
            match (rng.u8(..6), selected_id) {
                (0, Some(id)) => cluster.kill_node(&id),
                (1, Some(id)) => {
                    _ = cluster.planner_input.statuses.entry(id).and_modify(|status| status.is_leaving = true)
                }
                (2, _) => cluster.seal_migrations(|| rng.bool()),
                _ => cluster.start_node(rng.usize(..3)),
            }
            cluster.apply_plan();
        }
        cluster.run_until_balanced();
    }
}

#[test]
fn a_join_migrates_only_the_quota_of_the_joining_node() {
    let mut cluster = TestCluster::new(0);
    for node_count in 1..=12 {
        cluster.start_node(0);
        assert_eq!(
            cluster.run_until_balanced(),
            if node_count == 1 { 0 } else { usize::from(SLOT_COUNT) / node_count }
        );
    }
}

#[test]
fn replicas_avoid_the_machine_of_their_primary() {
    let mut cluster = TestCluster::new(1);
    for machine in [0, 0, 1, 1, 2, 2] {
        cluster.start_node(machine);
        cluster.run_until_balanced();
    }
    for primary in cluster.topology.iter_primaries() {
        let replicas: Vec<_> = cluster.topology.iter_replicas(primary.shard).collect();
        std::assert_matches!(replicas[..], [replica] if replica.machine != primary.machine);
    }
}

#[test]
fn the_replica_with_the_highest_offset_is_promoted() {
    for (offsets, expected_id) in [([7, 9], "003"), ([9, 7], "002")] {
        let mut cluster = TestCluster::new(2);
        (0..3).for_each(|machine| cluster.start_node(machine));
        cluster.run_until_balanced();
        cluster.planner_input.replica_offsets =
            ["002", "003"].map(String::from).into_iter().zip(offsets).collect();
        cluster.kill_node("001");
        assert_eq!(cluster.run_until_balanced(), 0);
        assert_eq!(cluster.topology.find_slot_owner(0).unwrap().id, expected_id);
    }
}
