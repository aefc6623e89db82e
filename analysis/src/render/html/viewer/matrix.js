// @ts-check
// Computes each host's self share of the functions that are hottest, or that differ most between hosts.

import { FOLDED_ROOT_FRAME, ROOT_FRAME } from "./payload.js";
import { findResponsibleNode } from "./tree.js";
import { computeMedian, listThreadHosts } from "./weights.js";

/** @import { Metric, ReportData } from "./payload.js" */
/** @import { RowFilter } from "./weights.js" */

/** @typedef {{ index: number, name: string, total: number, isComparable: boolean, isSampled: boolean }} MatrixHost */
/** @typedef {{ frame: number, shares: Float64Array, median: number, outlier: MatrixHost, excess: number }} MatrixRow */
/** @typedef {{ hosts: MatrixHost[], rows: MatrixRow[] }} Matrix `shares` is indexed by `MatrixHost.index`. */

const MAX_FUNCTION_COUNT = 40;
/** A host with fewer samples is not compared, because its shares are mostly noise. */
export const MIN_HOST_SAMPLE_COUNT = 20;
const MIN_STANDARD_ERRORS = 3;

/**
 * Sorts the functions and the hosts by their largest excess over the median host.
 * @param {ReportData} data @param {Metric} metric @param {RowFilter} filter @param {boolean} isApplicationOnly
 * @returns {Matrix}
 */
export function computeMatrix(data, metric, filter, isApplicationOnly) {
  const hostRows = groupRowsByHost(data, metric, filter, isApplicationOnly);
  const totals = hostRows.map(({ weights }) => weights.reduce((sum, weight) => sum + weight, 0));
  const minTotal = metric.unit === "samples" && totals.some((total) => total >= MIN_HOST_SAMPLE_COUNT) ? MIN_HOST_SAMPLE_COUNT : 0;
  const allHosts = data.hosts.map((name, index) => ({ index, name, total: totals[index], isComparable: totals[index] >= minTotal, isSampled: metric.unit === "samples" }));
  const hosts = allHosts.filter((host) => host.total > 0);
  const comparableHosts = hosts.filter((host) => host.isComparable);

  // A function's highest share on any host ranks both the hot functions and one host's outliers.
  const [maxShares, shares] = [new Float64Array(data.frames.length), new Float64Array(data.frames.length)];
  for (const { index, total } of comparableHosts) {
    const { frames, weights } = hostRows[index];
    for (let row = 0; row < frames.length; row++) shares[frames[row]] += weights[row] / total;
    for (let row = 0; row < frames.length; row++) {
      maxShares[frames[row]] = Math.max(maxShares[frames[row]], shares[frames[row]]);
      shares[frames[row]] = 0;
    }
  }
  const minShare = maxShares.toSorted().at(-MAX_FUNCTION_COUNT) ?? 0;
  const topFrames = [...maxShares.keys()].filter((frame) => maxShares[frame] > 0 && maxShares[frame] >= minShare).sort((a, b) => maxShares[b] - maxShares[a]).slice(0, MAX_FUNCTION_COUNT);

  const rowIndexes = new Int8Array(data.frames.length).fill(-1);
  const rowShares = topFrames.map((frame, index) => {
    rowIndexes[frame] = index;
    return new Float64Array(data.hosts.length);
  });
  for (const { index, total } of hosts) {
    const { frames, weights } = hostRows[index];
    for (let row = 0; row < frames.length; row++) {
      if (rowIndexes[frames[row]] >= 0) rowShares[rowIndexes[frames[row]]][index] += weights[row] / total;
    }
  }
  const rows = topFrames.map((frame, index) => summarizeShares(frame, rowShares[index], comparableHosts)).sort((a, b) => b.excess - a.excess);
  const excesses = allHosts.map((host) => (host.isComparable ? Math.max(...rows.map((row) => computeExcess(row, host))) : -1));
  return { hosts: hosts.sort((a, b) => excesses[b.index] - excesses[a.index]), rows };
}

/** @param {number} frame @param {Float64Array} shares @param {MatrixHost[]} hosts @returns {MatrixRow} */
function summarizeShares(frame, shares, hosts) {
  const median = computeMedian(hosts.map((host) => shares[host.index]));
  const excesses = hosts.map((host) => computeExcess({ shares, median }, host));
  const excess = Math.max(...excesses);
  return { frame, shares, median, outlier: hosts[excesses.indexOf(excess)], excess };
}

/**
 * Returns the host's share minus the median, or 0 if sampling noise can explain the difference.
 * @param {{ shares: Float64Array, median: number }} row @param {MatrixHost} host
 */
export function computeExcess({ shares, median }, { index, total, isSampled }) {
  const meanShare = (shares[index] + median) / 2;
  const standardError = isSampled ? Math.sqrt((2 * meanShare * (1 - meanShare)) / total) : 0;
  return Math.abs(shares[index] - median) >= MIN_STANDARD_ERRORS * standardError ? shares[index] - median : 0;
}

/**
 * Returns the responsible frame and the weight of each host's rows that pass `filter`.
 * @param {ReportData} data @param {Metric} metric @param {RowFilter} filter @param {boolean} isApplicationOnly
 */
function groupRowsByHost(data, { nodes, threads, buckets, weights }, filter, isApplicationOnly) {
  const threadHosts = listThreadHosts(data);
  const offsets = new Uint32Array(data.hosts.length + 1);
  for (let row = 0; row < nodes.length; row++) offsets[threadHosts[threads[row]] + 1] += filter.threads[threads[row]] & filter.buckets[buckets[row]];
  for (let host = 1; host < offsets.length; host++) offsets[host] += offsets[host - 1];
  const [groupedFrames, groupedWeights] = [new Uint32Array(offsets[data.hosts.length]), new Float64Array(offsets[data.hosts.length])];
  const nextOffsets = offsets.slice();
  for (let row = 0; row < nodes.length; row++) {
    if (!(filter.threads[threads[row]] & filter.buckets[buckets[row]])) continue;
    const offset = nextOffsets[threadHosts[threads[row]]]++;
    const frame = data.tree.frames[findResponsibleNode(data.tree, nodes[row], isApplicationOnly)];
    groupedFrames[offset] = frame === ROOT_FRAME ? FOLDED_ROOT_FRAME : frame;
    groupedWeights[offset] = weights[row];
  }
  return data.hosts.map((_, host) => ({ frames: groupedFrames.subarray(offsets[host], offsets[host + 1]), weights: groupedWeights.subarray(offsets[host], offsets[host + 1]) }));
}
