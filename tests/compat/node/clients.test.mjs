// Tests typical ioredis and node-redis usage against the server on SERVER_PORT.

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";

import Redis from "ioredis";
import { createClient } from "redis";

const address = { host: "127.0.0.1", port: Number(process.env.SERVER_PORT) };

function connectIoredis(context) {
  const client = new Redis(address);
  context.after(() => client.disconnect());
  return client;
}

async function connectNodeRedis(context, options) {
  const client = await createClient({ socket: address, ...options }).connect();
  context.after(() => client.destroy());
  await client.flushAll();
  return client;
}

test("ioredis stores binary values and runs transactions", async (context) => {
  const client = connectIoredis(context);
  const value = Buffer.from([0, 255, 13, 10]);
  await client.set("binary", value, "EX", 3600);
  assert.deepEqual(await client.getBuffer("binary"), value);
  const results = await client.multi().hset("user", { name: "a" }).hgetall("user").exec();
  assert.deepEqual(results, [[null, 1], [null, { name: "a" }]]);
});

test("ioredis runs a script by source and then by SHA-1 digest", async (context) => {
  const client = connectIoredis(context);
  client.defineCommand("hit", { numberOfKeys: 1, lua: "return redis.call('INCRBY', KEYS[1], ARGV[1])" });
  assert.deepEqual([await client.hit("hits", 2), await client.hit("hits", 3)], [2, 5]);
});

test("ioredis receives pub/sub messages", async (context) => {
  const subscriber = connectIoredis(context);
  await subscriber.subscribe("news");
  const message = once(subscriber, "message");
  assert.equal(await connectIoredis(context).publish("news", "hello"), 1);
  assert.deepEqual(await message, ["news", "hello"]);
});

for (const RESP of [2, 3]) {
  test(`node-redis runs pipelines, SCAN and sorted set commands in RESP${RESP}`, async (context) => {
    const client = await connectNodeRedis(context, { RESP });
    const keys = Array.from({ length: 1000 }, (_, index) => `key:${index}`);
    await Promise.all(keys.map((key) => client.setEx(key, 3600, key)));
    assert.deepEqual(await client.mGet(keys), keys);

    const scannedKeys = [];
    for await (const page of client.scanIterator({ TYPE: "string", COUNT: 100 })) {
      scannedKeys.push(...page);
    }
    assert.deepEqual(new Set(scannedKeys), new Set(keys));

    const ranking = [{ value: "b", score: 1 }, { value: "a", score: 2.5 }];
    await client.zAdd("board", ranking);
    assert.deepEqual(await client.zRangeWithScores("board", 0, -1), ranking);
  });
}
