// Runs BullMQ with its default settings against the server on SERVER_PORT, which test_job_queues.py keeps full.

import assert from "node:assert/strict";
import { on } from "node:events";
import { test } from "node:test";

import { FlowProducer, Queue, QueueEvents, Worker } from "bullmq";
import Redis from "ioredis";

const connection = { host: "127.0.0.1", port: Number(process.env.SERVER_PORT) };

/** Starts a queue named after the test, with its event listener and a worker that calls `processJob`. */
async function startQueue(context, processJob) {
  const name = context.name.replaceAll(/\W+/g, "-");
  const queue = new Queue(name, { connection });
  const events = new QueueEvents(name, { connection, lastEventId: "0" });
  const worker = new Worker(name, processJob, { connection });
  const errors = [];
  for (const emitter of [queue, events, worker]) {
    emitter.on("error", (error) => errors.push(error));
  }
  context.after(async () => {
    await Promise.all([worker.close(), events.close(), queue.close()]);
    assert.deepEqual(errors, []);
  });
  await events.waitUntilReady();
  return { queue, events };
}

test("jobs outlast every cache entry and finish once", async (context) => {
  const client = new Redis(connection);
  context.after(() => client.disconnect());
  const processedNumbers = [];
  const { queue, events } = await startQueue(context, async (job) => {
    if (job.data.number === 0) {
      await client.rpush("turnover-requests", job.id);
      await client.blpop("turnovers", 0);
    }
    processedNumbers.push(job.data.number);
    return 2 * job.data.number;
  });
  const numbers = [...Array(50).keys()];
  const jobs = await queue.addBulk(numbers.map((number) => ({ name: "double", data: { number } })));
  assert.equal(await jobs.at(-1).waitUntilFinished(events), 98);
  assert.deepEqual(processedNumbers, numbers);
  assert.deepEqual(await queue.getJobCounts("completed", "failed"), { completed: 50, failed: 0 });
});

test("delays and priorities order the jobs", async (context) => {
  const processedNames = [];
  const { queue, events } = await startQueue(context, async (job) => processedNames.push(job.name));
  await queue.pause();
  await queue.add("low", {}, { priority: 9 });
  await queue.add("high", {}, { priority: 1 });
  const delayedJob = await queue.add("delayed", {}, { delay: 1000, priority: 10 });
  await queue.resume();
  await delayedJob.waitUntilFinished(events);
  assert.deepEqual(processedNames, ["high", "low", "delayed"]);
  assert.ok((await queue.getJob(delayedJob.id)).processedOn >= delayedJob.timestamp + 1000);
});

test("failed jobs are retried until their last attempt", async (context) => {
  const { queue, events } = await startQueue(context, async (job) => {
    assert.ok(job.attemptsMade >= 2, "too early");
    return job.attemptsMade;
  });
  const backoff = { type: "exponential", delay: 50 };
  const recoveringJob = await queue.add("recovers", {}, { attempts: 3, backoff });
  assert.equal(await recoveringJob.waitUntilFinished(events), 2);
  const failingJob = await queue.add("fails", {}, { attempts: 2, backoff });
  await assert.rejects(failingJob.waitUntilFinished(events), /too early/);
  assert.deepEqual(await queue.getJobCounts("completed", "failed"), { completed: 1, failed: 1 });
});

test("a flow's parent gets the results of its children", async (context) => {
  const { queue, events } = await startQueue(context, async (job) =>
    Object.values(await job.getChildrenValues()).reduce((sum, value) => sum + value, job.data.value),
  );
  const flows = new FlowProducer({ connection });
  context.after(() => flows.close());
  const createNode = (value, children) => ({ name: "sum", queueName: queue.name, data: { value }, children });
  const { job } = await flows.add(createNode(1, [createNode(20), createNode(300, [createNode(4000)])]));
  assert.equal(await job.waitUntilFinished(events), 4321);
});

test("events report each stage of a job", async (context) => {
  const { queue, events } = await startQueue(context, (job) => job.updateProgress(50));
  const stages = ["added", "waiting", "active", "progress", "completed"];
  const reportedStages = [];
  for (const stage of stages) {
    events.on(stage, () => reportedStages.push(stage));
  }
  const completions = on(events, "completed");
  await queue.add("report", {});
  await completions.next();
  assert.deepEqual(reportedStages, stages);
});

test("a job scheduler repeats a job", async (context) => {
  const { queue, events } = await startQueue(context, async () => {});
  const completions = on(events, "completed");
  await queue.upsertJobScheduler("tick", { every: 200, limit: 3 });
  for (let count = 0; count < 3; count++) {
    await completions.next();
  }
  assert.equal(await queue.getCompletedCount(), 3);
});
