// @ts-check
// Converts the state's host, process, thread and time filters to masks over threads and buckets.

import { formatOffset } from "./format.js";

/** @import { Process, ReportData, TimeAxis } from "./payload.js" */
/** @import { State } from "./state.js" */

/** @typedef {Pick<State, "host" | "process" | "pid" | "thread" | "tid" | "range">} Scope */
/** @typedef {[number, number]} BucketRange The first and the last bucket. */

/** @type {Scope} */
export const FULL_SCOPE = { host: [], process: "", pid: "", thread: "", tid: "", range: "" };

/** @param {Scope} state @returns {Scope} */
export function getScope({ host, process, pid, thread, tid, range }) {
  return { host, process, pid, thread, tid, range };
}

/** @param {Scope} scope @param {string} host */
export function includesHost(scope, host) {
  return scope.host.length === 0 || scope.host.includes(host);
}

/** @param {Scope} scope @param {Pick<Process, "name" | "pid">} process */
export function includesProcess(scope, { name, pid }) {
  return (!scope.process || scope.process === name) && (!scope.pid || scope.pid === pid);
}

/** @param {ReportData} data @param {Scope} scope */
export function buildThreadMask({ hosts, threads }, scope) {
  const hostMask = hosts.map((host) => includesHost(scope, host));
  const mask = new Uint8Array(threads.length);
  threads.forEach(({ process, id, name }, index) => {
    const includesThread = (!scope.thread || scope.thread === name) && (!scope.tid || scope.tid === id);
    mask[index] = Number(hostMask[process.host] && includesThread && includesProcess(scope, process));
  });
  return mask;
}

/** @param {TimeAxis} time @param {string} range */
export function buildBucketMask(time, range) {
  const mask = new Uint8Array(time.bucketCount + 1);
  const buckets = parseRange(time, range);
  return buckets ? mask.fill(1, buckets[0], buckets[1] + 1) : mask.fill(1);
}

/** @param {TimeAxis} time @param {string} range @returns {BucketRange | null} */
export function parseRange({ stepMs, bucketCount }, range) {
  const match = /^(\d+)-(\d+)$/.exec(range);
  if (!match || bucketCount === 0) return null;
  const [from, to] = match.slice(1).map((seconds) => (Number(seconds) * 1000) / stepMs);
  return [Math.floor(from) + 1, Math.min(Math.ceil(to), bucketCount)];
}

/** @param {TimeAxis} time @param {BucketRange} range */
export function encodeRange({ stepMs }, [first, last]) {
  return `${((first - 1) * stepMs) / 1000}-${(last * stepMs) / 1000}`;
}

/** @param {string} range */
export function describeRange(range) {
  return range.split("-").map((seconds) => formatOffset(Number(seconds))).join(" to ");
}

/**
 * Returns the scope that `against` names, or null if the state lacks the filter that it refers to.
 * @param {ReportData} data @param {Scope} scope @param {string} against
 * @returns {Scope | null}
 */
export function resolveComparison({ hosts, time }, scope, against) {
  const buckets = parseRange(time, scope.range);
  // Ids identify a process or a thread only on its own host.
  const otherHostScope = { ...scope, pid: "", tid: "" };
  const otherHosts = hosts.filter((host) => !includesHost(scope, host));
  if (against === "others" && otherHosts.length > 0) return { ...otherHostScope, host: otherHosts };
  if (against.startsWith("host:")) return { ...otherHostScope, host: [against.slice("host:".length)] };
  if (against.startsWith("range:")) return { ...scope, range: against.slice("range:".length) };
  if (against === "before" && buckets) return { ...scope, range: encodeRange(time, [1, buckets[0] - 1]) };
  if (against === "after" && buckets) return { ...scope, range: encodeRange(time, [buckets[1] + 1, time.bucketCount]) };
  return null;
}

/** @param {string} against */
export function describeComparison(against) {
  if (against.startsWith("host:")) return against.slice("host:".length);
  if (against.startsWith("range:")) return describeRange(against.slice("range:".length));
  /** @type {Record<string, string>} */
  const labels = { baseline: "the baseline", others: "the other hosts", before: "the time before", after: "the time after" };
  return labels[against] ?? against;
}

/**
 * Returns the filter after a click on `host`: only that host, or all if it was the only one.
 * With Ctrl, Cmd or Shift, the click adds or removes it.
 * @param {Scope} scope @param {string} host @param {MouseEvent} event
 */
export function toggleHost(scope, host, event) {
  const isAdditive = event.ctrlKey || event.metaKey || event.shiftKey;
  const others = scope.host.filter((name) => name !== host);
  if (isAdditive) return { host: scope.host.includes(host) ? others : [...others, host] };
  return { host: scope.host.length === 1 && others.length === 0 ? [] : [host], pid: "", tid: "" };
}
