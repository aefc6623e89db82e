// @ts-check
// A table that sorts by any column, and shows its rows a page at a time.

import { addWordBreaks, createButton, createElement, createSection } from "./dom.js";
import { includesHost } from "./filters.js";
import { compareNames, formatCount, formatNumber } from "./format.js";
import { selectFirst } from "./sorting.js";

/** @import { Child } from "./dom.js" */
/** @import { Model } from "./model.js" */
/** @import { Row, TableData } from "./payload.js" */

/**
 * @template T
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: T) => any} getValue The sort key. A missing value is shown as a dash.
 * @property {(value: any, row: T) => Child} [format]
 * @property {boolean} [isText] Text is aligned left and sorted in ascending order first.
 */

/**
 * @template T
 * @typedef {object} TableOptions
 * @property {string} title Also identifies the table in the state.
 * @property {string} [caption] Follows the title of a section.
 * @property {Column<T>[]} columns
 * @property {T[]} rows
 * @property {string} [sortedBy] The title of the default sort column.
 * @property {(a: T, b: T) => number} [compareTies]
 * @property {number} [pageSize]
 * @property {(row: T) => boolean} [isSelected]
 * @property {(row: T, event: MouseEvent) => void} [onSelect] Also makes the first text column a button.
 */

/** @type {Map<string, number>} */
const visibleRowCounts = new Map();

/**
 * @param {string} title @param {string} key @param {(value: any, row: Row) => Child} format
 * @returns {Column<Row>}
 */
export function defineNumberColumn(title, key, format = formatNumber) {
  return { title, getValue: (row) => row[key], format };
}

/** @param {string} title @param {string} key @returns {Column<Row>} */
export function defineTextColumn(title, key) {
  return { title, getValue: (row) => row[key], isText: true };
}

/**
 * Returns the row count that the user asked for, if any.
 * @param {string} title
 */
export function countVisibleRows(title) {
  return visibleRowCounts.get(convertToId(title));
}

/** @template T @param {Model} model @param {TableOptions<T>} options */
export function renderTable(model, options) {
  const { title, columns, rows, pageSize = 15 } = options;
  const id = convertToId(title);
  const [, sortId = convertToId(options.sortedBy ?? ""), direction = "desc"] = model.state.sort.find((entry) => entry.startsWith(`${id}.`))?.split(".") ?? [];
  const sortColumn = columns.find((column) => convertToId(column.title) === sortId);

  /** @param {Column<T>} column */
  const renderHeading = (column) => {
    const isAscendingNext = column === sortColumn ? direction === "desc" : column.isText;
    const entry = [id, convertToId(column.title), isAscendingNext ? "asc" : "desc"].join(".");
    const sortByColumn = () => model.update({ sort: [...model.state.sort.filter((other) => !other.startsWith(`${id}.`)), entry] }, true);
    const order = column === sortColumn ? (direction === "asc" ? "ascending" : "descending") : undefined;
    const button = createButton(column.title, sortByColumn, { "data-key": `${id}.${column.title}` });
    return createElement("th", { scope: "col", class: column.isText ? "text" : "number", "aria-sort": order }, button);
  };
  const visibleCount = countVisibleRows(title) ?? pageSize;
  const compareRows = sortColumn && createComparator(sortColumn, direction);
  const visibleRows = compareRows ? selectFirst(rows, visibleCount, (a, b) => compareRows(a, b) || (options.compareTies?.(a, b) ?? 0)) : rows.slice(0, visibleCount);
  const showMoreRows = () => {
    visibleRowCounts.set(id, visibleCount * 3);
    model.update({}, true);
  };
  return createElement(
    "div",
    { class: "table" },
    createElement(
      "table",
      { "aria-label": title },
      createElement("thead", {}, createElement("tr", {}, columns.map(renderHeading))),
      createElement("tbody", {}, visibleRows.map((row, index) => renderRow(options, row, `${id}.${index}`))),
    ),
    rows.length > visibleCount && createButton(`Show more of ${formatCount(rows.length, "row")}`, showMoreRows, { class: "link more", "data-key": `${id}.more` }),
  );
}

/**
 * Renders a table of the report as a section, or returns null if it has no rows. The host filter
 * applies to rows that have a host.
 * @param {Model} model @param {TableData} data @param {Omit<TableOptions<Row>, "rows">} options
 */
export function renderTableSection(model, { rows, omitted_count }, options) {
  if (rows.length === 0) return null;
  const hasHosts = "host" in rows[0];
  const caption = options.caption ?? (!hasHosts && model.state.host.length > 0 && "This table covers all hosts.");
  return createSection(
    options.title,
    caption && createElement("p", { class: "hint" }, caption),
    renderTable(model, { ...options, rows: hasHosts ? rows.filter((row) => includesHost(model.state, row.host)) : rows }),
    renderOmissionNote(omitted_count),
  );
}

/** @param {number} omittedCount */
export function renderOmissionNote(omittedCount) {
  return omittedCount > 0 && createElement("p", { class: "hint" }, `Omitted to fit the page: ${formatCount(omittedCount, "smaller row")}.`);
}

/** @template T @param {TableOptions<T>} options @param {T} row @param {string} key */
function renderRow({ columns, isSelected, onSelect }, row, key) {
  const buttonColumn = onSelect && columns.find((column) => column.isText);
  const cells = columns.map((column) => {
    const value = column.getValue(row) ?? null;
    const content = value === null ? "–" : (column.format?.(value, row) ?? addWordBreaks(String(value)));
    const attributes = { type: "button", "aria-label": String(value), title: String(value), "data-key": key };
    return createElement("td", { class: column.isText ? "text" : "number" }, column === buttonColumn ? createElement("button", attributes, content) : content);
  });
  const onclick = onSelect && ((/** @type {MouseEvent} */ event) => onSelect(row, event));
  return createElement("tr", { class: onSelect && "selectable", "aria-current": isSelected?.(row) || undefined, onclick }, cells);
}

/**
 * Rows without a value are last in both directions.
 * @template T @param {Column<T>} column @param {string} direction @returns {(a: T, b: T) => number}
 */
function createComparator({ getValue, isText }, direction) {
  const sign = direction === "asc" ? 1 : -1;
  const missingValue = sign * Number.MAX_VALUE;
  if (isText) return (a, b) => sign * compareNames(getValue(a) ?? "", getValue(b) ?? "");
  return (a, b) => sign * ((getValue(a) ?? missingValue) - (getValue(b) ?? missingValue));
}

/** @param {string} title */
function convertToId(title) {
  return title.toLowerCase().replace(/\W+/g, "-");
}
