"""Tests a cluster with etcd outages, restores, history compaction and non-default etcd settings."""

import json
import subprocess
import time
from base64 import b64decode, b64encode
from urllib.error import HTTPError

import pytest

from faults import failures
from harness.cluster import run_cluster
from harness.processes import wait_until


def encode_key(key):
    return b64encode(key.encode()).decode()


def read_topology(etcd):
    response = etcd.send_request("kv/range", key=encode_key("/larder/larder/topology"))
    return json.loads(b64decode(response["kvs"][0]["value"]))


def read_log(cluster, node):
    return (cluster.process_manager.directory / f"{node.port}.log").read_text()


def enable_authentication(etcd):
    etcd.send_request("auth/user/add", name="root", password="password")
    etcd.send_request("auth/role/add", name="root")
    etcd.send_request("auth/user/grant", user="root", role="root")
    etcd.send_request("auth/enable")


def test_nodes_stay_available_during_an_etcd_outage():
    """The outage lasts two lease TTLs, so only peer leases can keep the nodes serving."""
    with run_cluster(3) as cluster, failures.assert_availability(cluster):
        cluster.etcd.stop_members()
        time.sleep(6)
        cluster.etcd.start_members()


def test_a_restore_of_etcd_keeps_one_cluster_and_its_keys():
    with run_cluster(1) as cluster:
        cluster.etcd.save_backup()
        original_node = cluster.nodes[0]
        cluster.add_node()
        cluster.add_node()
        cluster.wait_until_converged()
        # No node of the backup's topology remains.
        cluster.kill_node(original_node)
        cluster.wait_until_converged()
        cluster.get_key_owner("key").run_command("SET", "key", "value")
        epoch = read_topology(cluster.etcd)["epoch"]

        cluster.etcd.restore_backup()
        cluster.add_node()
        cluster.wait_until_converged()

        topology = read_topology(cluster.etcd)
        assert topology["epoch"] > epoch
        assert {node["id"] for node in topology["nodes"]} == {
            node.run_command("CLUSTER", "MYID") for node in cluster.nodes
        }
        assert cluster.get_key_owner("key").run_command("GET", "key") == "value"


def test_history_is_compacted_unless_etcd_has_other_keys():
    def is_compacted():
        try:
            cluster.etcd.send_request("kv/range", key=encode_key("/larder/"), revision=1)
        except HTTPError as error:
            return b"compacted" in error.read()
        return False

    def add_revisions_and_a_node():
        for _ in range(300):
            cluster.etcd.send_request("kv/put", key=encode_key("/larder/other/key"))
        return cluster.add_node("--loglevel", "debug")

    with run_cluster(0) as cluster:
        cluster.etcd.send_request("kv/put", key=encode_key("/registry/key"))
        first_node = add_revisions_and_a_node()
        wait_until(
            lambda: "keys outside /larder/" in read_log(cluster, first_node),
            f"node {first_node.port} to log the skipped compaction",
        )
        assert not is_compacted()
        cluster.etcd.send_request("kv/deleterange", key=encode_key("/registry/key"))
        add_revisions_and_a_node()
        wait_until(is_compacted, "etcd's history to be compacted")


def test_a_raised_lease_ttl_is_logged():
    with run_cluster(0) as cluster:
        cluster.etcd.stop_members()
        cluster.etcd.extra_flags = ["--heartbeat-interval", "250", "--election-timeout", "2500"]
        cluster.etcd.start_members()
        node = cluster.add_node()
        wait_until(
            lambda: "lease TTL of 4 s" in read_log(cluster, node),
            f"node {node.port} to log a lease TTL of 4 s",
        )


def test_an_expired_token_is_replaced_without_a_warning():
    with run_cluster(0, "--cluster-etcd-user", "root", "--cluster-etcd-password", "password") as cluster:
        key_path = cluster.process_manager.directory / "jwt.key"
        key_path.write_text("signing key")
        cluster.etcd.stop_members()
        token_options = f"jwt,priv-key={key_path},sign-method=HS256,ttl=2s"
        cluster.etcd.extra_flags = ["--auth-token", token_options, "--bcrypt-cost", "4"]
        cluster.etcd.start_members()
        enable_authentication(cluster.etcd)
        node = cluster.add_node()
        # Bootstrapping takes 3 s, which is longer than a token is valid.
        cluster.wait_until_converged()
        assert "auth token" not in read_log(cluster, node)


@pytest.mark.parametrize(
    ("subject", "usage", "expected"),
    [("/CN=larder", "clientAuth", "without a CN"), ("/O=larder", "serverAuth", "signed for clientAuth")],
)
def test_the_cause_of_a_client_certificate_rejection_is_logged(
    certificate_directory, tmp_path, subject, usage, expected
):
    def create_certificate(name, subject, *options):
        command = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj {subject}
            -keyout {name}.key -out {name}.pem"""
        subprocess.run([*command.split(), *options], cwd=tmp_path, check=True, capture_output=True)

    def build_certificate_flags(name):
        return (
            "--tls-client-cert-file",
            tmp_path / f"{name}.pem",
            "--tls-client-key-file",
            tmp_path / f"{name}.key",
        )

    create_certificate("ca", "/CN=ca")
    signing_flags = ("-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE", "-addext")
    create_certificate("rejected", subject, *signing_flags, f"extendedKeyUsage={usage}")
    create_certificate("accepted", "/O=larder", *signing_flags, "extendedKeyUsage=clientAuth")
    # etcd's gateway connects to etcd with the server's certificate, so that CA must be trusted too.
    trusted_ca_path = tmp_path / "trusted.pem"
    trusted_ca_path.write_text(
        (tmp_path / "ca.pem").read_text() + (certificate_directory / "ca.pem").read_text()
    )
    flags = f"""--cluster-ca-file {certificate_directory}/ca.pem
        --cluster-etcd-user root --cluster-etcd-password password"""
    with run_cluster(0, *flags.split(), etcd_certificate_directory=certificate_directory) as cluster:
        enable_authentication(cluster.etcd)
        cluster.etcd.stop_members()
        cluster.etcd.extra_flags = ["--client-cert-auth", "--trusted-ca-file", str(trusted_ca_path)]
        cluster.etcd.members = [cluster.etcd.start_member(0)]
        node = cluster.add_node(*build_certificate_flags("rejected"))
        wait_until(lambda: expected in read_log(cluster, node), f"node {node.port} to log {expected!r}")
        cluster.kill_node(node)
        cluster.add_node(*build_certificate_flags("accepted"))
        cluster.wait_until_converged()
