// @ts-check
// Sums the rows of a metric that pass a filter: by node, by function, or by host and time.

import { FOLDED_ROOT_FRAME } from "./payload.js";
import { findResponsibleNode, listOutermostNodes, UNFOLDED_FLAGS } from "./tree.js";

/** @import { Metric, ReportData } from "./payload.js" */
/** @import { Attribution, Tree } from "./tree.js" */

/** @typedef {{ threads: Uint8Array, buckets: Uint8Array }} RowFilter 1 for each included thread and bucket. */
/** @typedef {{ self: Float64Array, total: Float64Array }} FunctionCosts Indexed by frame. */

/**
 * @typedef {object} Weights Indexed by node.
 * @property {Float64Array} self
 * @property {Float64Array} total
 * @property {Float64Array} folded The part of `total` that has no application frame below the node.
 */

/** Indexed by a node's flags. The loops over all rows and nodes multiply, which is faster than a branch. */
const FOLDED_FACTORS = new Float64Array(UNFOLDED_FLAGS + 1).fill(1, 0, 1);

/** @param {Tree} tree @returns {Weights} */
export function allocateWeights({ nodeCount }) {
  return { self: new Float64Array(nodeCount), total: new Float64Array(nodeCount), folded: new Float64Array(nodeCount) };
}

/**
 * Overwrites the arrays of `buffers`, and returns them in a new object.
 * @param {Tree} tree @param {Metric} metric @param {RowFilter | "baseline"} filter @param {Weights} buffers
 * @returns {Weights}
 */
export function computeWeights(tree, metric, filter, { self, total, folded }) {
  self.fill(0);
  if (filter === "baseline") {
    for (let row = 0; row < metric.baselineNodes.length; row++) self[metric.baselineNodes[row]] = metric.baselineWeights[row];
  } else {
    addRowsToNodes(metric, filter, self);
  }
  total.set(self);
  folded.set(self);
  addCalleesToCallers(tree, total, folded);
  return { self, total, folded };
}

/** @param {Metric} metric @param {RowFilter} filter @param {Float64Array} self */
function addRowsToNodes({ nodes, threads, buckets, weights }, { threads: threadMask, buckets: bucketMask }, self) {
  for (let row = 0; row < nodes.length; row++) {
    self[nodes[row]] += weights[row] * (threadMask[threads[row]] & bucketMask[buckets[row]]);
  }
}

/** @param {Tree} tree @param {Float64Array} total @param {Float64Array} folded */
function addCalleesToCallers({ nodeCount, callers, flags }, total, folded) {
  for (let node = nodeCount - 1; node > 0; node--) {
    const caller = callers[node];
    total[caller] += total[node];
    folded[caller] += folded[node] * FOLDED_FACTORS[flags[node]];
  }
}

/** @param {Tree} tree @param {Weights} weights @param {Attribution} attribution @returns {FunctionCosts} */
export function computeFunctionCosts(tree, weights, { frames, firstNodes }) {
  return { self: sumByKey(frames, weights.self, firstNodes.length), total: sumByKey(tree.outermostFrames, weights.total, firstNodes.length) };
}

/** @param {Uint32Array} keys @param {Float64Array} values @param {number} keyCount */
function sumByKey(keys, values, keyCount) {
  const sums = new Float64Array(keyCount);
  for (let index = 0; index < keys.length; index++) sums[keys[index]] += values[index];
  return sums;
}

/**
 * Returns 1 for each node whose stack contains `frame`.
 * @param {Tree} tree @param {number} frame
 */
export function buildStackMask(tree, frame) {
  const mask = new Uint8Array(tree.nodeCount);
  if (frame === FOLDED_ROOT_FRAME) return mask.map((_, node) => Number(findResponsibleNode(tree, node, true) === 0));
  for (const node of listOutermostNodes(tree, frame)) mask.fill(1, node, tree.ends[node]);
  return mask;
}

/** @param {ReportData} data */
export function listThreadHosts({ threads }) {
  return new Uint32Array(threads.map((thread) => thread.process.host));
}

/**
 * Returns each host's weight in each bucket.
 * @param {ReportData} data @param {Metric} metric @param {Uint8Array} threadMask @param {Uint8Array} [stackMask]
 */
export function sumByHostAndBucket(data, { nodes, threads, buckets, weights }, threadMask, stackMask) {
  const stride = data.time.bucketCount + 1;
  const sums = new Float64Array(data.hosts.length * stride);
  const threadHosts = listThreadHosts(data);
  for (let row = 0; row < nodes.length; row++) {
    if (stackMask && !stackMask[nodes[row]]) continue;
    sums[threadHosts[threads[row]] * stride + buckets[row]] += weights[row] * threadMask[threads[row]];
  }
  return data.hosts.map((_, host) => sums.subarray(host * stride, (host + 1) * stride));
}

/**
 * Returns each thread's weight in the buckets of `bucketMask`, and the stacks of `stackMask`.
 * @param {ReportData} data @param {Metric} metric @param {Uint8Array} bucketMask @param {Uint8Array} [stackMask]
 */
export function sumByThread(data, { nodes, threads, buckets, weights }, bucketMask, stackMask) {
  const sums = new Float64Array(data.threads.length);
  for (let row = 0; row < nodes.length; row++) {
    if (!stackMask || stackMask[nodes[row]]) sums[threads[row]] += weights[row] * bucketMask[buckets[row]];
  }
  return sums;
}

/**
 * Returns the lower median, which with two hosts leaves the higher one as the outlier.
 * @param {ArrayLike<number>} values
 */
export function computeMedian(values) {
  return Float64Array.from(values).sort()[(values.length - 1) >> 1] ?? 0;
}
