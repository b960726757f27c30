"""Tests node joins, removals and failures in clusters under a verified load, and prints the measurements."""

import argparse
from collections.abc import Callable

from . import failures, java, load_balancer, memory_pressure, scaling

options: argparse.Namespace
SCENARIOS: dict[str, Callable[[], str]] = {
    "resize": scaling.run_resize_scenario,
    "failover": lambda: failures.run_failover_scenario(run_count=options.runs),
    "no-replica": failures.run_no_replica_scenario,
    "etcd-outage": lambda: failures.run_etcd_outage_scenario(outage_seconds=options.outage),
    "etcd-member": lambda: failures.run_etcd_member_scenario(fault_seconds=6),
    "haproxy": load_balancer.run_haproxy_scenario,
    "full-memory": lambda: memory_pressure.run_full_memory_scenario(key_count=200_000),
    "disk-tier": lambda: memory_pressure.run_disk_tier_scenario(key_count=60_000),
    "many": lambda: scaling.run_large_cluster_scenario(node_count=options.nodes),
    "copy": lambda: scaling.run_data_transfer_scenario(data_mib=512),
    "java": lambda: java.run_java_scenario(options.classpath),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("scenarios", nargs="*", help=f"scenarios to run: {', '.join(SCENARIOS)} (default: all)")
parser.add_argument("--runs", type=int, default=20, help="number of failovers per fault type")
parser.add_argument("--outage", type=float, default=60, help="duration of the etcd outage, in seconds")
parser.add_argument("--nodes", type=int, default=50, help="number of nodes in the scenario 'many'")
parser.add_argument("--classpath", help="absolute paths of the jars of Jedis, Lettuce and their dependencies")
options = parser.parse_args()
if unknown_names := set(options.scenarios) - set(SCENARIOS):
    parser.error(f"unknown scenario: {', '.join(unknown_names)}")
for name in options.scenarios or SCENARIOS:
    print(f"{name}: {SCENARIOS[name]()}")
