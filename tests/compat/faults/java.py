"""Tests Jedis and Lettuce on a one-node cluster, and on a six-node cluster before and after a failover."""

import subprocess
from collections.abc import Callable
from pathlib import Path

from harness import servers
from harness.cluster import run_cluster

SOURCE_DIRECTORY = Path(__file__).parent.with_name("java")


def run_client_checks(source_file: str, classpath: str, port: int, inject_fault: Callable[[], None]) -> None:
    """Runs the checks in `source_file` before and after `inject_fault`.

    The Java program runs its checks once per input line, and reuses one client.
    """
    command = ["java", "-cp", classpath, str(SOURCE_DIRECTORY / source_file), str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdin and process.stdout
        for is_second_run in (False, True):
            if is_second_run:
                inject_fault()
            process.stdin.write(b"\n")
            output_line = process.stdout.readline()
            assert output_line == b"ok\n", f"{source_file} printed {output_line!r}, expected 'ok'"
    assert process.returncode == 0


def run_java_scenario(classpath: str | None) -> str:
    if not classpath:
        return "skipped: pass the jars of Jedis and Lettuce with --classpath"
    with servers.run_larder("--cluster") as single_node, run_cluster(6, "--cluster-replicas", "1") as cluster:

        def trigger_failover() -> None:
            cluster.kill_node(cluster.get_primaries()[0])
            cluster.add_node()
            cluster.wait_until_converged()

        for source_file in ("JedisCheck.java", "LettuceCheck.java"):
            run_client_checks(source_file, classpath, single_node.port, lambda: None)
            run_client_checks(source_file, classpath, cluster.nodes[-1].port, trigger_failover)
    return "Jedis and Lettuce pass on one node, and on six nodes before and after a failover"
