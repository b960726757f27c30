# Three primaries and three replicas on 127.0.0.1:7001 to 7006: docker compose -f docker/cluster.yaml up
name: larder-cluster

x-settings: &settings
  LARDER_CLUSTER_ETCD: http://etcd:2379
  LARDER_CLUSTER_REPLICAS: "1"
  # Clients on the host are sent to the published ports. The nodes reach each other on the compose network.
  LARDER_CLUSTER_ANNOUNCE_IP: 127.0.0.1
  # Both are safe only because the ports are published on loopback. To publish them further, choose a
  # secret, and set LARDER_REQUIREPASS in place of the second.
  LARDER_CLUSTER_SECRET: ${LARDER_CLUSTER_SECRET:-only-for-this-machine}
  LARDER_PROTECTED_MODE: "no"

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
  depends_on: [etcd]
  mem_limit: 256m
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  etcd:
    image: quay.io/coreos/etcd:v3.5.21
    command:
      - etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    restart: unless-stopped
  node1:
    <<: *node
    environment: { <<: *settings, LARDER_PORT: "7001" }
    ports: ["127.0.0.1:7001:7001"]
  node2:
    <<: *node
    environment: { <<: *settings, LARDER_PORT: "7002" }
    ports: ["127.0.0.1:7002:7002"]
  node3:
    <<: *node
    environment: { <<: *settings, LARDER_PORT: "7003" }
    ports: ["127.0.0.1:7003:7003"]
  node4:
    <<: *node
    environment: { <<: *settings, LARDER_PORT: "7004" }
    ports: ["127.0.0.1:7004:7004"]
  node5:
    <<: *node
    environment: { <<: *settings, LARDER_PORT: "7005" }
    ports: ["127.0.0.1:7005:7005"]
  node6:
    <<: *node
    environment: { <<: *settings, LARDER_PORT: "7006" }
    ports: ["127.0.0.1:7006:7006"]
