// @ts-check
// Formats numbers, sizes, durations and function names for display.

const INTEGER_FORMAT = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
export const compareNames = new Intl.Collator("en", { numeric: true }).compare;

/** @param {number} value */
export function formatNumber(value) {
  return Math.abs(value) < 100 && !Number.isInteger(value) ? value.toFixed(2) : INTEGER_FORMAT.format(value);
}

/** @param {number} count @param {string} noun */
export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} share */
export function formatPercent(share) {
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(share * 100).toFixed(1)}%`;
}

/**
 * Formats the difference of two shares, in percentage points.
 * @param {number} difference
 */
export function formatPoints(difference) {
  const points = Math.round(difference * 1000) / 10;
  return `${formatSigned(points, (value) => value.toFixed(1))} pt`;
}

/** @param {number} value @param {(magnitude: number) => string} formatMagnitude */
export function formatSigned(value, formatMagnitude) {
  return (value > 0 ? "+" : value < 0 ? "−" : "") + formatMagnitude(Math.abs(value));
}

/** @param {number} bytes */
export function formatBytes(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB", "EB"];
  const exponent = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), units.length - 1);
  return `${(bytes / 1000 ** exponent).toFixed(exponent > 0 ? 1 : 0)} ${units[exponent]}`;
}

/** @param {number} ms */
export function formatMillis(ms) {
  if (ms < 1000) return `${ms.toFixed(ms < 10 && ms > 0 ? 2 : 0)} ms`;
  return ms < 600_000 ? `${(ms / 1000).toFixed(1)} s` : `${formatNumber(Math.round(ms / 60_000))} min`;
}

/** @param {number} weight @param {string} unit */
export function formatWeight(weight, unit) {
  if (unit === "bytes") return formatBytes(weight);
  if (unit === "nanoseconds") return formatMillis(weight / 1e6);
  return unit === "samples" || unit === "count" ? formatNumber(weight) : `${formatNumber(weight)} ${unit}`;
}

/**
 * Like `formatWeight`, but names the unit of samples.
 * @param {number} weight @param {string} unit
 */
export function formatAmount(weight, unit) {
  return unit === "samples" ? formatCount(weight, "sample") : formatWeight(weight, unit);
}

/**
 * Formats a time after the start, as `45 s`, `2:05` or `1:02:05`.
 * @param {number} seconds
 */
export function formatOffset(seconds) {
  if (seconds < 60) return `${seconds} s`;
  const parts = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60, seconds % 60].slice(seconds < 3600 ? 1 : 0);
  return parts.map((part, index) => String(part).padStart(index > 0 ? 2 : 1, "0")).join(":");
}

/** @param {number} unixMs */
export function formatUtc(unixMs) {
  const time = new Date(unixMs);
  return Number.isNaN(time.getTime()) ? "–" : `${time.toISOString().slice(0, 19).replace("T", " ")} UTC`;
}

/** @param {string[]} names */
export function formatList(names) {
  return names.slice(0, 3).join(", ") + (names.length > 3 ? ` and ${formatNumber(names.length - 3)} more` : "");
}

/** @param {string} text */
export function capitalize(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/**
 * Splits a function's name before its last `partCount` parts, as in `Shop.Web.` and `Cart.Show(int)`.
 * @param {string} name @param {number} partCount
 */
export function splitName(name, partCount = 2) {
  const starts = [];
  let packageStart = 0;
  let depth = 0;
  for (let index = 0; index < name.length; index++) {
    const character = name[index];
    if ("<[(".includes(character)) depth++;
    else if (">])".includes(character)) depth--;
    else if (depth !== 0) continue;
    else if (character === " " && !name.includes("::", index)) break;
    else if (character === "/") packageStart = index + 1;
    else if (character === "." && name[index - 1] !== ".") starts.push(index + 1);
    else if (character === ":" && name[index - 1] === ":") starts.push(index + 1);
  }
  const start = Math.max(starts.at(-partCount) ?? 0, packageStart);
  return start < name.length ? [name.slice(0, start), name.slice(start)] : ["", name];
}
