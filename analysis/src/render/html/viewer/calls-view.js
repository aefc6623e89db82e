// @ts-check
// Shows incoming requests by route, and outbound calls by endpoint, each with its latency on every host.

import { createElement } from "./dom.js";
import { formatMillis, formatNumber, formatUtc } from "./format.js";
import { defineBarColumn } from "./memory-view.js";
import { defineNumberColumn, defineTextColumn, renderTableSection } from "./table.js";

/** @import { Child } from "./dom.js" */
/** @import { Model } from "./model.js" */
/** @import { Row, TableData } from "./payload.js" */
/** @import { Column } from "./table.js" */

/** @param {Model} model @returns {Child[]} */
export function renderRequestSections(model) {
  const { routes, host_routes, slowest_requests, request_stages, status_codes } = model.data.tables;
  const selectedRow = routes.rows.find((row) => row.route === model.state.row) ?? routes.rows.at(0);
  return [
    renderTableSection(model, routes, {
      title: "Routes",
      sortedBy: "p99",
      pageSize: 10,
      columns: [defineTextColumn("Route", "route"), ...defineLatencyColumns(routes), defineTextColumn("Slowest on", "slowest_host")],
      isSelected: (row) => row === selectedRow,
      onSelect: (row) => model.update({ row: row.route }),
    }),
    selectedRow && renderHostLatencies(model, host_routes, selectedRow.route, ""),
    renderTableSection(model, slowest_requests, {
      title: "Slowest requests",
      sortedBy: "Duration",
      pageSize: 10,
      columns: [
        defineBarColumn("Duration", slowest_requests, "duration_ms", formatMillis),
        { title: "Status", getValue: (row) => (row.is_finished ? row.status : 0), format: (status) => String(status || "open") },
        { title: "Request", isText: true, getValue: (row) => `${row.method} ${row.path}` },
        { title: "Slowest stage", isText: true, getValue: (row) => row.slowest_stage?.name, format: (name, row) => `${name} (${formatMillis(row.slowest_stage.duration_ms)})` },
        defineTextColumn("Host", "host"),
        defineNumberColumn("Start", "start_ms", formatUtc),
      ],
    }),
    renderTableSection(model, request_stages, {
      title: "Request time, by module or stage",
      sortedBy: "Time",
      columns: [defineBarColumn("Time", request_stages, "duration_ms", formatMillis), defineTextColumn("Stage", "name")],
    }),
    renderTableSection(model, status_codes, { title: "Status codes", columns: [defineBarColumn("Requests", status_codes, "1", formatNumber), { title: "Status", isText: true, getValue: (row) => String(row[0]) }] }),
  ];
}

/** @param {Model} model @returns {Child[]} */
export function renderDependencySections(model) {
  const { dependencies, host_dependencies } = model.data.tables;
  /** @param {Row} row */
  const getKey = (row) => `${row.kind} ${row.endpoint}`;
  const selectedRow = dependencies.rows.find((row) => [getKey(row), row.endpoint].includes(model.state.row)) ?? dependencies.rows[0];
  return [
    renderTableSection(model, dependencies, {
      title: "Outbound calls",
      sortedBy: "Total time",
      pageSize: 10,
      columns: [defineTextColumn("Endpoint", "endpoint"), defineTextColumn("Kind", "kind"), ...defineLatencyColumns(dependencies), defineTextColumn("Slowest on", "slowest_host")],
      isSelected: (row) => row === selectedRow,
      onSelect: (row) => model.update({ row: getKey(row) }),
    }),
    renderHostLatencies(model, host_dependencies, selectedRow.endpoint, selectedRow.kind),
  ];
}

/**
 * Lists every host, and highlights those in the filter, so that they can be compared with the rest.
 * @param {Model} model @param {TableData} table @param {string} name @param {string} kind
 */
function renderHostLatencies(model, table, name, kind) {
  if (model.data.hosts.length === 1) return null;
  const matchingRows = table.rows.filter((row) => row.name === name && row.kind === kind);
  // Only outbound calls, which have a kind, record failures.
  const rows = matchingRows.map(({ host, failed, ...figures }) => ({ ...figures, ...(kind && { failed }), hostName: host }));
  const hostTable = { rows, omitted_count: table.omitted_count };
  return renderTableSection(model, hostTable, {
    title: "On each host",
    caption: [kind, name].filter(Boolean).join(" "),
    sortedBy: "p99",
    columns: [defineTextColumn("Host", "hostName"), ...defineLatencyColumns(hostTable)],
    isSelected: (row) => model.state.host.includes(row.hostName),
  });
}

/** @param {TableData} table @returns {Column<Row>[]} */
function defineLatencyColumns(table) {
  /** @param {string} title @param {string} key @returns {Column<Row>} */
  const defineQuantileColumn = (title, key) => ({ ...defineBarColumn(title, table, key, formatMillis), getValue: (row) => (row.finished > 0 ? row[key] : null) });
  const optionalColumns = [defineNumberColumn("Slowest", "slowest_ms", formatMillis), defineNumberColumn("Total time", "total_ms", formatMillis)];
  const failureColumn = defineNumberColumn("Failed", "failed", (count) => createElement("span", { class: count > 0 ? "grew" : undefined }, formatNumber(count)));
  return [
    defineQuantileColumn("Median", "median_ms"),
    defineQuantileColumn("p99", "p99_ms"),
    ...optionalColumns.filter((column) => table.rows.some(column.getValue)),
    defineNumberColumn("Finished", "finished"),
    defineNumberColumn("Open", "unfinished"),
    ...(table.rows.some((row) => "failed" in row) ? [failureColumn] : []),
  ];
}
