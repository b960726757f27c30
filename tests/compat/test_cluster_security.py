"""Tests TLS and password authentication on every connection type of a cluster."""

import json
import ssl
import subprocess
from base64 import b64encode
from contextlib import closing
from http.client import HTTPSConnection

import pytest
import redis

from harness.cluster import run_cluster
from harness.processes import find_free_port, wait_until

PASSWORD = "for-clients"


def enable_etcd_authentication(etcd):
    """Enables authentication on `etcd`, and restricts the user `larder` to its cluster's key prefix."""
    prefix = {
        "key": b64encode(b"/larder/larder/").decode(),
        "range_end": b64encode(b"/larder/larder0").decode(),
    }
    for name in ("root", "larder"):
        etcd.send_request("auth/user/add", name=name, password=f"{name}-password")
        etcd.send_request("auth/role/add", name=name)
        etcd.send_request("auth/user/grant", user=name, role=name)
    etcd.send_request("auth/role/grant", name="larder", perm={"permType": "READWRITE", **prefix})
    etcd.send_request("auth/enable")


@pytest.fixture(scope="module")
def tls_cluster(certificate_directory):
    flags = f"""--tls-cluster yes --tls-cert-file {certificate_directory}/server.pem
        --tls-key-file {certificate_directory}/server.key
        --cluster-ca-file {certificate_directory}/ca.pem --cluster-replicas 1
        --cluster-etcd-user larder --cluster-etcd-password larder-password"""
    with run_cluster(0, *flags.split(), etcd_certificate_directory=certificate_directory) as cluster:
        enable_etcd_authentication(cluster.etcd)
        for _ in range(3):
            cluster.add_node("--tls-port", find_free_port(), password=PASSWORD)
        cluster.wait_until_converged()
        yield cluster


def test_clients_are_redirected_to_tls_ports(tls_cluster, certificate_directory):
    port = tls_cluster.nodes[0].run_command("CLUSTER", "SLOTS")[0][2][1]
    options = {"password": PASSWORD, "ssl": True, "ssl_ca_certs": str(certificate_directory / "ca.pem")}
    with redis.RedisCluster("127.0.0.1", port, **options) as client:
        assert all(client.set(key, key) and client.get(key) == key.encode() for key in "abcd")


def test_http_requests_are_forwarded_with_their_credentials(tls_cluster, certificate_directory):
    tls_context = ssl.create_default_context(cafile=certificate_directory / "ca.pem")

    def send_request(node, method, path, body=None, credentials=f"default:{PASSWORD}"):
        with closing(
            HTTPSConnection("127.0.0.1", node.http_port, timeout=60, context=tls_context)
        ) as connection:
            connection.request(
                method, path, body, {"Authorization": b"Basic " + b64encode(credentials.encode())}
            )
            response = connection.getresponse()
            return response.status, response.read()

    for node in tls_cluster.nodes:
        node.run_command("ACL", "SETUSER", "reader", "on", ">reads", "~*", "+@read")
    # A node streams a large body to the key's owner, and buffers a small body.
    for key, body in (("small", b"value"), ("large", b"value" * 50_000)):
        path = f"/caches/things/{key}"
        for node in tls_cluster.nodes:
            assert send_request(node, "PUT", path, body)[0] in (201, 204)
            assert send_request(node, "GET", path, credentials="reader:reads") == (200, body)
            assert send_request(node, "DELETE", path, credentials="reader:reads")[0] == 403
            assert send_request(node, "GET", path, credentials="default:wrong")[0] == 401
    assert (
        send_request(tls_cluster.nodes[0], "DELETE", "/caches/things", credentials="reader:reads")[0] == 403
    )
    assert json.loads(send_request(tls_cluster.nodes[0], "DELETE", "/caches/things")[1]) == {"deleted": 2}


def test_a_node_with_a_wrong_secret_logs_an_error_and_exits(tls_cluster):
    command = tls_cluster.build_node_command(
        find_free_port(), "--tls-port", find_free_port(), "--cluster-secret", "another"
    )
    result = subprocess.run(command, check=False, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "the two nodes differ in cluster-secret" in result.stderr
    assert tls_cluster.nodes[0].get_info("CLUSTER", "INFO")["cluster_known_nodes"] == "3"


def test_a_node_rejected_by_etcd_logs_an_error_and_is_unhealthy(tls_cluster, certificate_directory):
    node = tls_cluster.add_node("--tls-port", find_free_port(), "--cluster-etcd-password", "wrong")
    log_path = tls_cluster.process_manager.directory / f"{node.port}.log"
    wait_until(
        lambda: "authentication failed" in log_path.read_text(),
        f"node {node.port} to log the authentication failure",
    )
    tls_context = ssl.create_default_context(cafile=certificate_directory / "ca.pem")
    with closing(HTTPSConnection("127.0.0.1", node.http_port, timeout=60, context=tls_context)) as connection:
        connection.request("GET", "/healthz")
        assert connection.getresponse().status == 503
    tls_cluster.kill_node(node)
