// Tests the cluster clients of ioredis and node-redis against the node on SERVER_PORT.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Cluster } from "ioredis";
import { createCluster } from "redis";

const port = Number(process.env.SERVER_PORT);

async function checkKeysAcrossSlots(client, keyPrefix) {
  const keys = Array.from({ length: 200 }, (_, index) => `${keyPrefix}:${index}`);
  await Promise.all(keys.map((key) => client.set(key, key)));
  assert.deepEqual(await Promise.all(keys.map((key) => client.get(key))), keys);
}

test("ioredis writes and reads keys across cluster slots", async (context) => {
  const client = new Cluster([{ host: "127.0.0.1", port }]);
  context.after(() => client.disconnect());
  await checkKeysAcrossSlots(client, "ioredis");
});

test("node-redis writes and reads keys across cluster slots", async (context) => {
  const client = createCluster({ rootNodes: [{ url: `redis://127.0.0.1:${port}` }] });
  await client.connect();
  context.after(() => client.destroy());
  await checkKeysAcrossSlots(client, "node-redis");
});
