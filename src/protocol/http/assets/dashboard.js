// The dashboard: polls /stats every second, renders the charts, and handles the key lookup form.

import { BYTES, COUNT, MAX_SAMPLES, PERCENT, SECONDS, renderChart } from "./charts.js";
import { createDefinitionItems, createElement, fetchFromServer, getElementById, renderResult } from "./page.js";

const POLL_INTERVAL_MS = 1000;

/** @typedef {Record<string, number>} Metrics */
/**
 * @typedef {object} Stats
 * @property {{ larder_version: string, run_id: string, uptime_in_seconds: number, server_time_usec: number }} server
 * @property {Metrics} clients
 * @property {Metrics} memory
 * @property {Metrics} compression Omits `stored_bytes` unless the user can read all keys.
 * @property {Metrics} disk Contains only `disk_enabled` if there is no disk tier.
 * @property {Metrics} stats
 * @property {Record<string, Metrics>} keyspace
 * @property {{ bounds: number[], counts: number[] }} latency
 */
/** @typedef {ReturnType<typeof computeSample>} Sample */
/**
 * @typedef {object} Card
 * @property {string} title
 * @property {boolean} [needsDisk]
 * @property {import("./charts.js").Unit} unit
 * @property {{ name: string, field: keyof Sample, color: string, isLimit?: boolean }[]} lines
 * @property {(current: Sample) => [string, string]} formatHeadline
 */

/** @type {Card[]} */
const CARDS = [
  {
    title: "Requests",
    unit: COUNT,
    lines: [{ name: "commands", field: "requests", color: "blue" }],
    formatHeadline: (current) => [COUNT.format(current.requests), "a second"],
  },
  {
    title: "Hit ratio",
    unit: PERCENT,
    lines: [{ name: "hits", field: "hitRatio", color: "green" }],
    formatHeadline: (current) => [PERCENT.format(current.hitRatio), `${COUNT.format(current.misses)} misses a second`],
  },
  {
    title: "Latency in the server",
    unit: SECONDS,
    lines: [{ name: "p99", field: "p99", color: "violet" }, { name: "median", field: "median", color: "blue" }],
    formatHeadline: (current) => [SECONDS.format(current.median), `median, p99 ${SECONDS.format(current.p99)}`],
  },
  {
    title: "Memory",
    unit: BYTES,
    lines: [{ name: "resident", field: "resident", color: "amber" }, { name: "limit", field: "limit", color: "red", isLimit: true }],
    formatHeadline: (current) => [BYTES.format(current.resident), `of ${BYTES.format(current.limit)}`],
  },
  {
    title: "Saved by compression",
    unit: BYTES,
    lines: [{ name: "raw", field: "raw", color: "green" }, { name: "stored", field: "stored", color: "amber" }],
    formatHeadline: ({ raw, stored }) => [BYTES.format(Math.max(raw - stored, 0)), stored ? `a ratio of ${(raw / stored).toFixed(1)}` : ""],
  },
  {
    title: "Evictions and expiries",
    unit: COUNT,
    lines: [{ name: "evicted", field: "evicted", color: "red" }, { name: "expired", field: "expired", color: "violet" }],
    formatHeadline: (current) => [COUNT.format(current.evicted + current.expired), "keys a second"],
  },
  {
    title: "Disk tier",
    needsDisk: true,
    unit: BYTES,
    lines: [{ name: "used", field: "diskUsed", color: "amber" }, { name: "limit", field: "diskLimit", color: "red", isLimit: true }],
    formatHeadline: (current) => [COUNT.format(current.diskKeys), `keys, ${COUNT.format(current.diskErrors)} errors`],
  },
  {
    title: "Disk traffic",
    needsDisk: true,
    unit: BYTES,
    lines: [{ name: "read", field: "diskRead", color: "blue" }, { name: "written", field: "diskWritten", color: "violet" }],
    formatHeadline: (current) => [BYTES.format(current.diskRead + current.diskWritten), "a second"],
  },
];

/** Computes the rates and gauges for the interval between two /stats responses. @param {Stats} previous @param {Stats} current */
function computeSample(previous, current) {
  const seconds = (current.server.server_time_usec - previous.server.server_time_usec) / 1e6;
  /** @type {(name: string, section?: "stats" | "disk") => number} */
  const computeRate = (name, section = "stats") => (seconds > 0 ? Math.max(current[section][name] - previous[section][name], 0) / seconds : NaN);
  const bucketCounts = current.latency.counts.map((count, bucket) => Math.max(count - previous.latency.counts[bucket], 0));
  const hits = computeRate("keyspace_hits");
  const misses = computeRate("keyspace_misses");
  return {
    requests: Math.round(computeRate("total_commands_processed")),
    hitRatio: hits / (hits + misses),
    misses: Math.round(misses),
    diskUsed: current.disk.disk_used_bytes ?? NaN,
    diskLimit: current.disk.disk_size,
    diskKeys: current.disk.disk_keys,
    diskErrors: current.disk.disk_read_errors + current.disk.disk_write_errors,
    diskRead: computeRate("disk_read_bytes", "disk"),
    diskWritten: computeRate("disk_written_bytes", "disk"),
    median: computeQuantile(0.5, bucketCounts, current.latency.bounds),
    p99: computeQuantile(0.99, bucketCounts, current.latency.bounds),
    resident: current.memory.used_memory_rss,
    limit: current.memory.maxmemory,
    raw: current.compression.raw_bytes,
    stored: current.compression.stored_bytes ?? NaN,
    evicted: Math.round(computeRate("evicted_keys")),
    expired: Math.round(computeRate("expired_keys")),
  };
}

/**
 * Returns the `fraction` quantile of a histogram by linear interpolation within a bucket, or NaN if it is empty.
 * @param {number} fraction @param {number[]} counts @param {number[]} bounds The upper bound of each bucket.
 */
function computeQuantile(fraction, counts, bounds) {
  let rank = fraction * counts.reduce((sum, count) => sum + count);
  for (const [bucket, count] of counts.entries()) {
    if (count > 0 && rank <= count) {
      const lower = bounds[bucket - 1] ?? 0;
      return lower + ((bounds[bucket] ?? lower) - lower) * (rank / count);
    }
    rank -= count;
  }
  return NaN;
}

/** @param {Card} card @param {Sample[]} history @returns {HTMLElement} */
function renderCard({ title, unit, lines, formatHeadline }, history) {
  const [headlineValue, note] = formatHeadline(history[history.length - 1]);
  const legend = lines.length > 1 ? lines.map((line) => createElement("span", line.color, line.name)) : [];
  return createElement(
    "section",
    "card",
    createElement("div", "title", createElement("h2", "", title), createElement("div", "legend", ...legend)),
    createElement("p", "headline", createElement("strong", "", headlineValue), note),
    renderChart(lines.map((line) => ({ ...line, values: history.map((sample) => sample[line.field]) })), unit),
  );
}

/** @param {number} seconds @returns {string} */
function formatDuration(seconds) {
  const [unitSeconds, name] = seconds >= 172800 ? [86400, "days"] : seconds >= 7200 ? [3600, "h"] : seconds >= 120 ? [60, "min"] : [1, "s"];
  return `${Math.floor(seconds / unitSeconds)} ${name}`;
}

/** @param {Stats} stats @returns {Record<string, string>} */
function getSummaryFields({ server, clients, compression, keyspace }) {
  return {
    Keys: Object.values(keyspace).reduce((sum, database) => sum + database.keys, 0).toLocaleString("en"),
    Clients: String(clients.connected_clients),
    Dictionaries: String(compression.dictionaries),
    Uptime: formatDuration(server.uptime_in_seconds),
    Version: server.larder_version,
  };
}

/** Returns `response`, or throws the server's error message if it failed. @param {Response} response @returns {Promise<Response>} */
async function checkResponse(response) {
  if (!response.ok) throw new Error((await response.json()).message);
  return response;
}

/** @param {Stats | null} previous @param {Sample[]} history */
async function pollStats(previous, history) {
  let state = { className: "green", textContent: "live" };
  try {
    /** @type {Stats} */
    const current = await (await fetchFromServer("/stats").then(checkResponse)).json();
    // A restart changes `run_id` and resets the counters, so rates cannot be computed across it.
    history = [...history, computeSample(previous?.server.run_id === current.server.run_id ? previous : current, current)].slice(-MAX_SAMPLES);
    previous = current;
    getElementById("facts").replaceChildren(...createDefinitionItems(getSummaryFields(current)));
    const cards = CARDS.filter((card) => current.disk.disk_enabled || !card.needsDisk);
    getElementById("charts").replaceChildren(...cards.map((card) => renderCard(card, history)));
  } catch (error) {
    state = { className: "red", textContent: error instanceof TypeError ? "unreachable" : /** @type {Error} */ (error).message };
  }
  Object.assign(getElementById("state"), state);
  setTimeout(() => pollStats(previous, history), POLL_INTERVAL_MS);
}

/** @param {string} key @returns {Promise<Node[]>} */
async function lookUpKey(key) {
  /** @type {{ type: string, ttl: number | null, memory: number, length?: number, content_type?: string, start?: string }} */
  const keyInfo = await (await fetchFromServer(`/keys?${new URLSearchParams({ key })}`).then(checkResponse)).json();
  const properties = {
    Key: key,
    Type: keyInfo.content_type ?? keyInfo.type,
    ...(keyInfo.length === undefined ? {} : { Length: BYTES.format(keyInfo.length) }),
    Memory: BYTES.format(keyInfo.memory),
    Expires: keyInfo.ttl === null ? "never" : `in ${formatDuration(keyInfo.ttl)}`,
  };
  return [createElement("dl", "", ...createDefinitionItems(properties)), ...(keyInfo.start ? [createElement("pre", "", keyInfo.start)] : [])];
}

getElementById("lookup").addEventListener("submit", (event) => {
  event.preventDefault();
  renderResult(getElementById("result"), () => lookUpKey(/** @type {HTMLInputElement} */ (getElementById("key")).value));
});
pollStats(null, []);
