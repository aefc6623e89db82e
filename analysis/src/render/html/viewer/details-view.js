// @ts-check
// Shows the remaining tables: baseline rates, exceptions, lock waits, processes, hosts and marks.

import { formatBytes, formatMillis, formatNumber, formatPercent, formatUtc } from "./format.js";
import { renderCallSites } from "./memory-view.js";
import { defineNumberColumn, defineTextColumn, renderTableSection } from "./table.js";

/** @import { Child } from "./dom.js" */
/** @import { Model } from "./model.js" */
/** @import { Row } from "./payload.js" */
/** @import { Column } from "./table.js" */

/** @type {Record<string, (value: number) => string>} */
const RATE_FORMATS = { count: formatNumber, bytes: formatBytes, milliseconds: formatMillis };

/** @param {Model} model @returns {Child[]} */
export function renderDetailSections(model) {
  const { tables, marks } = model.data;
  const hostColumn = defineTextColumn("Host", "host");
  /** @param {number} value @param {Row} row */
  const formatRate = (value, row) => RATE_FORMATS[row.unit](value);
  /** @param {string} title @param {string} gauge @param {"mean" | "peak"} statistic @param {(value: number) => string} format @returns {Column<Row>} */
  const defineGaugeColumn = (title, gauge, statistic, format) => ({ title, getValue: (row) => row.gauges[gauge]?.[statistic], format });
  return [
    renderTableSection(model, tables.rates, {
      title: "Against the baseline, per process",
      columns: [defineNumberColumn("Current", "value", formatRate), defineNumberColumn("Baseline", "baseline", formatRate), defineTextColumn("Measurement", "name")],
    }),
    renderCallSites(model, "Exceptions", tables.exception_sites, "exceptions", formatNumber),
    renderCallSites(model, "Lock waits", tables.contention_sites, "contention", (nanoseconds) => formatMillis(nanoseconds / 1e6)),
    renderTableSection(model, tables.processes, {
      title: "Processes",
      columns: [
        defineTextColumn("Process", "name"),
        hostColumn,
        defineNumberColumn("pid", "pid", String),
        defineNumberColumn("Samples", "samples"),
        defineNumberColumn("Cores", "cpu_cores", (cores) => cores.toFixed(2)),
        defineNumberColumn("CPU time explained", "explained_cpu_share", formatPercent),
        { ...defineTextColumn("CPU method", "cpu_method"), format: (method) => method.replaceAll("_", " ") },
        defineTextColumn("Runtime", "runtime"),
      ],
    }),
    renderTableSection(model, tables.counters, {
      title: "Counters",
      columns: [
        hostColumn,
        defineNumberColumn("pid", "pid", (pid) => String(pid || "whole host")),
        defineGaugeColumn("Mean cores", "cpu", "mean", (cores) => cores.toFixed(2)),
        defineGaugeColumn("Peak cores", "cpu", "peak", (cores) => cores.toFixed(2)),
        defineGaugeColumn("Peak memory", "memory", "peak", formatBytes),
        defineGaugeColumn("Peak threads", "threads", "peak", formatNumber),
        defineGaugeColumn("Peak handles", "handles", "peak", formatNumber),
        defineGaugeColumn("Read/s", "read", "mean", formatBytes),
        defineGaugeColumn("Written/s", "written", "mean", formatBytes),
      ],
    }),
    renderTableSection(model, { ...tables.hosts, rows: tables.hosts.rows.map((row) => ({ ...row, host: row.name })) }, {
      title: "Hosts",
      columns: [
        hostColumn,
        defineNumberColumn("Samples", "ranked_samples"),
        defineNumberColumn("Exceptions", "exceptions"),
        defineNumberColumn("Allocated", "allocated_bytes", formatBytes),
        defineNumberColumn("GC pauses", "gc_pause_ms", formatMillis),
        defineTextColumn("Hottest function", "hottest"),
      ],
    }),
    renderTableSection(model, { rows: marks, omitted_count: 0 }, { title: "Marks", columns: [defineNumberColumn("Time", "time_ms", formatUtc), defineTextColumn("Mark", "text")] }),
  ];
}
