// @ts-check
// Decodes the report's data, in the format that `payload/mod.rs` describes.

import { buildTree } from "./tree.js";

/** @typedef {"application" | "library" | "runtime" | "kernel" | "type"} Category */
/** @typedef {{ name: string, module: string, category: Category }} Frame */
/** @typedef {{ host: number, name: string, pid: string }} Process An unknown name or pid is empty. */
/** @typedef {{ process: Process, id: string, name: string }} Thread An unknown id or name is empty. */
/** @typedef {{ startMs: number, stepMs: number, bucketCount: number }} TimeAxis Buckets are numbered from 1. */
/** @typedef {Record<string, any>} Row A row of a table, with the keys of the JSON report. */
/** @typedef {{ rows: Row[], omitted_count: number }} TableData */

/**
 * @typedef {object} Metric The columns have one entry for each row, and are sorted by node.
 * @property {string} id
 * @property {string} name
 * @property {string} unit
 * @property {Uint32Array} nodes
 * @property {Uint32Array} threads
 * @property {Uint16Array} buckets 0 if the time is unknown.
 * @property {Float64Array} weights
 * @property {Uint32Array} baselineNodes
 * @property {Float64Array} baselineWeights
 * @property {number} total
 * @property {number} untimedWeight
 * @property {number} prunedWeight The weight of the stacks that lost their innermost frames.
 */

/**
 * @typedef {object} Finding
 * @property {string} kind
 * @property {string | null} function
 * @property {string | null} subject
 * @property {string | null} host
 * @property {number | null} pid
 * @property {string | null} metric
 * @property {number | null} from_ms
 * @property {number | null} to_ms
 */

/**
 * @typedef {object} ReportData
 * @property {string[]} hosts
 * @property {Process[]} processes
 * @property {Thread[]} threads
 * @property {Frame[]} frames
 * @property {import("./tree.js").Tree} tree
 * @property {Metric[]} metrics
 * @property {TimeAxis} time
 * @property {{ time_ms: number, text: string }[]} marks
 * @property {Finding[]} findings
 * @property {Record<string, TableData>} tables
 * @property {number} prunedNodeCount
 * @property {number} mergedRowCount The rows that were merged into another host's, thread's or time's.
 */

export const ROOT_FRAME = 0;
/** Stands for all stacks that have no application frame. */
export const FOLDED_ROOT_FRAME = 2;
const BUILT_IN_FRAMES = ["all", "[pruned]", "[outside application code]"];

/** @param {string} base64 @returns {Promise<ReportData>} */
export async function decodePayload(base64) {
  const stream = new Blob([decodeBase64(base64)]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  const headerLength = new DataView(buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, headerLength)));
  const reader = new ColumnReader(new Uint8Array(buffer, 4 + headerLength));

  /** @type {Frame[]} */
  const frames = BUILT_IN_FRAMES.map((name) => ({ name, module: "", category: "runtime" }));
  for (const [name, module, category] of header.frames) frames.push({ name, module, category });
  /** @type {Process[]} */
  const processes = [];
  for (const [host, name, pid] of header.processes) processes.push({ host, name: name ?? "", pid: String(pid ?? "") });
  /** @type {Thread[]} */
  const threads = [];
  for (const [process, id, name] of header.threads) threads.push({ process: processes[process], id: id ?? "", name: name ?? "" });

  const [ascents, nodeFrames] = [new Uint32Array(header.node_count), new Uint32Array(header.node_count)];
  reader.readColumn(ascents.subarray(1));
  reader.readColumn(nodeFrames.subarray(1));
  return {
    hosts: header.hosts,
    processes,
    threads,
    frames,
    tree: buildTree(ascents, nodeFrames, frames),
    metrics: header.metrics.map((/** @type {Row} */ metric) => readMetric(reader, metric)),
    time: { startMs: header.time.start_ms, stepMs: header.time.step_ms, bucketCount: header.time.bucket_count },
    marks: header.marks,
    findings: header.findings,
    tables: header.tables,
    prunedNodeCount: header.pruned_node_count,
    mergedRowCount: header.merged_row_count,
  };
}

/** @param {string} base64 */
function decodeBase64(base64) {
  // Browsers from before 2025 lack the native decoder.
  const { fromBase64 } = /** @type {{ fromBase64?: (text: string) => Uint8Array<ArrayBuffer> }} */ (Uint8Array);
  if (fromBase64) return fromBase64(base64);
  const text = atob(base64);
  return new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
}

/** @param {ColumnReader} reader @param {Row} description @returns {Metric} */
function readMetric(reader, { id, name, unit, row_count, baseline_row_count, pruned_weight }) {
  const nodes = reader.readColumn(new Uint32Array(row_count));
  const threads = reader.readColumn(new Uint32Array(row_count));
  const buckets = reader.readColumn(new Uint16Array(row_count));
  const weights = reader.readColumn(new Float64Array(row_count));
  const baselineNodes = reader.readColumn(new Uint32Array(baseline_row_count));
  const baselineWeights = reader.readColumn(new Float64Array(baseline_row_count));
  for (let row = 1; row < row_count; row++) {
    if (nodes[row] === 0) threads[row] += threads[row - 1];
    nodes[row] += nodes[row - 1];
  }
  for (let row = 1; row < baseline_row_count; row++) baselineNodes[row] += baselineNodes[row - 1];
  let [total, untimedWeight] = [0, 0];
  for (let row = 0; row < row_count; row++) {
    total += weights[row];
    if (buckets[row] === 0) untimedWeight += weights[row];
  }
  return { id, name, unit, nodes, threads, buckets, weights, baselineNodes, baselineWeights, total, untimedWeight, prunedWeight: pruned_weight };
}

class ColumnReader {
  /** @param {Uint8Array} bytes */
  constructor(bytes) {
    this.bytes = bytes;
    this.offset = 0;
  }

  /**
   * Fills `column` with the next LEB128 integers.
   * @template {Uint16Array | Uint32Array | Float64Array} T
   * @param {T} column
   */
  readColumn(column) {
    const { bytes } = this;
    let { offset } = this;
    for (let index = 0; index < column.length; index++) {
      let byte = bytes[offset++];
      let value = byte & 0x7f;
      for (let factor = 0x80; byte >= 0x80; factor *= 0x80) {
        byte = bytes[offset++];
        value += (byte & 0x7f) * factor;
      }
      column[index] = value;
    }
    this.offset = offset;
    return column;
  }
}
