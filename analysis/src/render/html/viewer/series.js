// @ts-check
// Converts metrics and counters to series, which have a value for each host and time bucket.

import { includesProcess } from "./filters.js";
import { capitalize, formatAmount, formatBytes, formatNumber } from "./format.js";
import { sumByHostAndBucket } from "./weights.js";

/** @import { Scope } from "./filters.js" */
/** @import { Metric, ReportData, Row } from "./payload.js" */

/**
 * @typedef {object} Series
 * @property {string} id
 * @property {string} name
 * @property {(value: number) => string} formatValue
 * @property {Float64Array[]} values Indexed by host, then by bucket. NaN where nothing was measured.
 * @property {Float64Array[]} [selectedValues] The selected function's part of `values`.
 */

/** @type {[string, string, (value: number) => string][]} */
const GAUGES = [
  ["cpu", "CPU cores", (cores) => cores.toFixed(2)],
  ["memory", "Memory", formatBytes],
  ["threads", "Threads", formatNumber],
  ["handles", "Handles", formatNumber],
  ["read", "Read per second", formatBytes],
  ["written", "Written per second", formatBytes],
];

/** @param {Metric} metric @param {Float64Array[]} values @returns {Series} */
export function buildMetricSeries({ id, name, unit }, values) {
  return { id, name: capitalize(name), formatValue: (weight) => formatAmount(Math.round(weight), unit), values };
}

/** @param {ReportData} data @param {Uint8Array} threadMask */
export function listMetricSeries(data, threadMask) {
  const timedMetrics = data.metrics.filter((metric) => metric.untimedWeight < metric.total);
  return timedMetrics.map((metric) => buildMetricSeries(metric, sumByHostAndBucket(data, metric, threadMask)));
}

/**
 * Sums the counters of each host's processes that pass the filter.
 * @param {ReportData} data @param {Scope} scope @returns {Series[]}
 */
export function listCounterSeries(data, scope) {
  const { rows } = data.tables.counters;
  const names = new Map(data.processes.map(({ host, pid, name }) => [`${pid} ${data.hosts[host]}`, name]));
  // The pid 0 is the whole host, which would count its processes twice.
  const processRows = rows.some((row) => row.pid !== 0) ? rows.filter((row) => row.pid !== 0) : rows;
  const includedRows = processRows.filter(({ host, pid }) => includesProcess(scope, { pid: String(pid), name: names.get(`${pid} ${host}`) ?? "" }));
  const series = GAUGES.map(([id, name, formatValue]) => {
    const values = data.hosts.map(() => new Float64Array(data.time.bucketCount + 1).fill(Number.NaN));
    for (const { host, gauges } of includedRows) {
      if (gauges[id]) addGauge(data, gauges[id], values[data.hosts.indexOf(host)]);
    }
    return { id: `counter-${id}`, name, formatValue, values };
  });
  return series.filter(({ values }) => values.some((hostValues) => hostValues.some((value) => value > 0)));
}

/**
 * Adds to each bucket the highest point in it. A bucket between two points gets the later one.
 * @param {ReportData} data @param {Row} gauge @param {Float64Array} sums
 */
function addGauge({ time }, { intervals_ms, values }, sums) {
  const peaks = new Float64Array(sums.length).fill(-1);
  let [timeMs, previousBucket] = [0, Number.POSITIVE_INFINITY];
  for (const [index, value] of values.entries()) {
    timeMs += intervals_ms[index];
    const bucket = Math.min(Math.floor((timeMs - time.startMs) / time.stepMs) + 1, time.bucketCount);
    for (let target = Math.max(Math.min(previousBucket + 1, bucket), 1); target <= bucket; target++) peaks[target] = Math.max(peaks[target], value);
    previousBucket = bucket;
  }
  for (const [bucket, peak] of peaks.entries()) {
    if (peak >= 0) sums[bucket] = (sums[bucket] || 0) + peak;
  }
}

/**
 * Returns the highest value in any time bucket.
 * @param {Float64Array[]} rows
 */
export function findPeak(rows) {
  let peak = 0;
  for (const values of rows) {
    for (let bucket = 1; bucket < values.length; bucket++) if (values[bucket] > peak) peak = values[bucket];
  }
  return peak;
}

/** @param {Float64Array[]} rows @param {number} bucketCount */
export function sumRows(rows, bucketCount) {
  const sums = new Float64Array(bucketCount + 1);
  for (const values of rows) {
    for (let bucket = 1; bucket <= bucketCount; bucket++) sums[bucket] += values[bucket] || 0;
  }
  return sums;
}
