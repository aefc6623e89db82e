// @ts-check
// Builds the timeline's tracks from series: bars for one host or the fleet, and line charts of hosts.

import { includesHost, toggleHost } from "./filters.js";
import { compareNames, formatCount, formatPercent, splitName } from "./format.js";
import { memoize } from "./memoize.js";
import { findPeak, sumRows } from "./series.js";

/** @import { Model } from "./model.js" */
/** @import { Series } from "./series.js" */
/** @import { PlotArea, Track } from "./timeline.js" */

export const LINE_COLORS = ["#3d7bf0", "#e8743b", "#19a979", "#b160e0", "#d9a400", "#e8527f", "#13a4b4", "#8a93a2"];
const sortHosts = memoize((/** @type {string[]} */ hosts) => hosts.map((_, index) => index).sort((a, b) => compareNames(hosts[a], hosts[b])));

/**
 * Returns the indexes of the hosts, in the natural order of their names.
 * @param {Model} model
 */
export function listHostsByName({ data }) {
  return sortHosts(data.hosts);
}

/** @param {Model} model */
export function listFilteredHosts(model) {
  return listHostsByName(model).filter((host) => includesHost(model.state, model.data.hosts[host]));
}

/**
 * Returns a track for the sum of the filtered hosts, and one for each host, which share a scale.
 * @param {Model} model @param {Series} series @param {number} height @returns {Track[]}
 */
export function buildHostTracks(model, series, height) {
  const { hosts, time } = model.data;
  const { values, selectedValues } = series;
  const peak = findPeak(values);
  const hostTracks = listHostsByName(model).map((host) => ({
    ...buildBarTrack(model, series, values[host], selectedValues?.[host], peak),
    label: hosts[host],
    height,
    isSelected: model.state.host.includes(hosts[host]),
    onLabelClick: (/** @type {MouseEvent} */ event) => model.update(toggleHost(model.state, hosts[host], event)),
  }));
  if (hosts.length === 1) return [{ ...hostTracks[0], caption: `peak ${series.formatValue(peak)}`, height: 44 }];

  const filteredHosts = listFilteredHosts(model);
  /** @param {Float64Array[]} rows */
  const sumFilteredHosts = (rows) => sumRows(filteredHosts.map((host) => rows[host]), time.bucketCount);
  const sums = sumFilteredHosts(values);
  const sumTrack = {
    ...buildBarTrack(model, series, sums, selectedValues ? sumFilteredHosts(selectedValues) : undefined, findPeak([sums])),
    label: filteredHosts.length === hosts.length ? "All hosts" : `${formatCount(filteredHosts.length, "host")} of ${hosts.length}`,
    caption: `peak ${series.formatValue(findPeak([sums]))}`,
    height: 36,
    isSelected: false,
    onLabelClick: () => model.update({ host: [] }),
  };
  return [sumTrack, ...hostTracks];
}

/**
 * @param {Model} model @param {Series} series @param {Float64Array} values
 * @param {Float64Array | undefined} selectedValues @param {number} peak
 * @returns {Pick<Track, "draw" | "describeBucket">}
 */
function buildBarTrack(model, series, values, selectedValues, peak) {
  return {
    draw: (context, palette, area) => {
      drawBars(context, area, values, peak, palette.series);
      if (selectedValues) drawBars(context, area, selectedValues, peak, palette.accent);
    },
    describeBucket: (bucket) => {
      if (Number.isNaN(values[bucket])) return ["Not measured"];
      const lines = [`${series.name}: ${series.formatValue(values[bucket])}`];
      if (selectedValues && values[bucket] > 0) lines.push(`${splitName(model.state.function)[1]}: ${formatPercent(selectedValues[bucket] / values[bucket])}`);
      return lines;
    },
  };
}

/** @param {CanvasRenderingContext2D} context @param {PlotArea} area @param {Float64Array} values @param {number} peak @param {string} color */
function drawBars(context, { x, y, bucketWidth, height }, values, peak, color) {
  context.fillStyle = color;
  for (let bucket = 1; bucket < values.length; bucket++) {
    if (!(values[bucket] > 0)) continue;
    const [left, right] = [Math.round(x + (bucket - 1) * bucketWidth), Math.round(x + bucket * bucketWidth)];
    const barHeight = Math.max((values[bucket] / peak) * height, 0.5);
    context.fillRect(left, y + height - barHeight, right - left - (bucketWidth > 6 ? 1 : 0), barHeight);
  }
}

/**
 * Returns a chart with a line for each filtered host, or with their maximum, mean and minimum if they
 * outnumber the colours.
 * @param {Model} model @param {Series} series @param {boolean} isSelected @returns {Track}
 */
export function buildChartTrack(model, series, isSelected) {
  const hosts = listFilteredHosts(model);
  const rows = hosts.map((host) => series.values[host]);
  const peak = findPeak(rows);
  const lines = hosts.length <= LINE_COLORS.length ? hosts.map((host, index) => ({ label: model.data.hosts[host], values: rows[index] })) : summarizeRows(rows);
  return {
    label: series.name,
    caption: `peak ${series.formatValue(peak)}`,
    height: 56,
    isSelected,
    draw: (context, _, area) => {
      for (const [index, { values }] of lines.entries()) drawLine(context, area, values, peak, LINE_COLORS[index]);
    },
    describeBucket: (bucket) => lines.filter(({ values }) => values[bucket] >= 0).map(({ label, values }) => `${label}: ${series.formatValue(values[bucket])}`),
    onLabelClick: () => model.update({ series: series.id }),
  };
}

export const SUMMARY_LABELS = ["mean of hosts", "highest host", "lowest host"];

/** @param {Float64Array[]} rows */
function summarizeRows(rows) {
  const lines = SUMMARY_LABELS.map((label) => ({ label, values: new Float64Array(rows[0].length).fill(Number.NaN) }));
  for (let bucket = 1; bucket < rows[0].length; bucket++) {
    let [count, sum, max, min] = [0, 0, 0, Number.POSITIVE_INFINITY];
    for (const values of rows) {
      if (Number.isNaN(values[bucket])) continue;
      count++;
      sum += values[bucket];
      max = Math.max(max, values[bucket]);
      min = Math.min(min, values[bucket]);
    }
    if (count > 0) [lines[0].values[bucket], lines[1].values[bucket], lines[2].values[bucket]] = [sum / count, max, min];
  }
  return lines;
}

/** @param {CanvasRenderingContext2D} context @param {PlotArea} area @param {Float64Array} values @param {number} peak @param {string} color */
function drawLine(context, { x, y, bucketWidth, height }, values, peak, color) {
  Object.assign(context, { strokeStyle: color, lineWidth: 1.5, lineJoin: "round" });
  context.beginPath();
  for (let bucket = 1; bucket < values.length; bucket++) {
    if (Number.isNaN(values[bucket])) continue;
    const [centerX, pointY] = [x + (bucket - 0.5) * bucketWidth, y + (height - 2) * (1 - values[bucket] / (peak || 1)) + 1];
    if (bucket === 1 || Number.isNaN(values[bucket - 1])) context.moveTo(centerX - bucketWidth / 2, pointY);
    context.lineTo(centerX, pointY);
    if (!(values[bucket + 1] >= 0)) context.lineTo(centerX + bucketWidth / 2, pointY);
  }
  context.stroke();
}
