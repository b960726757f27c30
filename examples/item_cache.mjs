// An item cache with a 60 s TTL, using ioredis's cluster client. PORT can be that of any node in the cluster.
//
//     larder --cluster &
//     npm install --prefix examples
//     node examples/item_cache.mjs [PORT]

import { setTimeout as sleep } from "node:timers/promises";

import { Cluster } from "ioredis";

const TTL_SECONDS = 60;
const cache = new Cluster([{ host: "127.0.0.1", port: Number(process.argv[2] ?? 6379) }]);

/**
 * Simulates a database query.
 * @param {number} id
 */
async function loadItem(id) {
  await sleep(200);
  return { id, name: `Item ${id}` };
}

/** @param {number} id */
async function getItem(id) {
  const key = `item:${id}`;
  const cached = await cache.get(key);
  if (cached !== null) return { cacheStatus: "hit", item: JSON.parse(cached) };
  const item = await loadItem(id);
  await cache.set(key, JSON.stringify(item), "EX", TTL_SECONDS);
  return { cacheStatus: "miss", item };
}

for (const id of [1, 2, 3, 1, 2, 3]) {
  const { cacheStatus, item } = await getItem(id);
  console.log(`${cacheStatus.padEnd(4)} ${item.name}, for ${await cache.ttl(`item:${id}`)} s more`);
}
await cache.quit();
