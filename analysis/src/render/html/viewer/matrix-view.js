// @ts-check
// Draws the matrix of functions by hosts, in which colour is the distance from the median host.

import { CanvasPane, fitText, hideTooltip, showTooltip } from "./canvas.js";
import { createElement, setChildren } from "./dom.js";
import { buildBucketMask, buildThreadMask } from "./filters.js";
import { formatAmount, formatCount, formatPercent, formatPoints, splitName } from "./format.js";
import { computeExcess, computeMatrix, MIN_HOST_SAMPLE_COUNT } from "./matrix.js";
import { memoize } from "./memoize.js";
import { createCodeToggle, renderPrecisionNote } from "./profile-view.js";
import { createMetricTimeline } from "./timeline-view.js";

/** @import { Palette } from "./canvas.js" */
/** @import { Matrix } from "./matrix.js" */
/** @import { Model } from "./model.js" */
/** @import { Metric } from "./payload.js" */

/** @typedef {{ row: number, column: number }} Cell */

const CELL_HEIGHT = 24;
const HEADER_HEIGHT = 24;
const MIN_WIDE_CELL_WIDTH = 54;
const MAX_CELL_WIDTH = 150;
/** The colour scale reaches at least this difference of shares, so that noise stays pale. */
const MIN_COLOR_RANGE = 0.15;

export class MatrixView {
  /** @type {Matrix} */
  matrix = { hosts: [], rows: [] };
  /** @type {Cell} */
  cursor = { row: 0, column: 0 };

  /** @param {Model} model */
  constructor(model) {
    const { data } = model;
    this.model = model;
    this.getMatrix = memoize((/** @type {Metric} */ metric, /** @type {string} */ json, /** @type {boolean} */ isApplicationOnly) => {
      const scope = JSON.parse(json);
      return computeMatrix(data, metric, { threads: buildThreadMask(data, scope), buckets: buildBucketMask(data.time, scope.range) }, isApplicationOnly);
    });
    this.components = [createMetricTimeline(model), createCodeToggle(model)];
    this.summary = createElement("p", { role: "status", "aria-label": "Largest difference" });
    this.statusLine = createElement("div", { class: "status-line" });
    this.pane = new CanvasPane("Functions by hosts. Arrow keys move between cells, and Enter opens one.", (context, palette) => this.draw(context, palette));
    this.announcement = createElement("p", { class: "visually-hidden", "aria-live": "polite" });
    const toolbar = createElement("div", { class: "toolbar" }, this.components[1].element, this.summary);
    this.element = createElement("div", { class: "matrix" }, this.components[0].element, toolbar, this.statusLine, this.pane.element, this.announcement);
    const { canvas } = this.pane;
    canvas.addEventListener("pointermove", (event) => this.showDetails(event));
    canvas.addEventListener("click", (event) => this.openCell(this.findCellAt(event)));
    canvas.addEventListener("keydown", (event) => this.handleKey(event));
    for (const type of ["focus", "blur"]) canvas.addEventListener(type, () => this.pane.redraw());
  }

  render() {
    const { model } = this;
    const scope = model.getScope();
    // One selected host is shown among all hosts, since it cannot be compared with itself.
    const matrix = this.getMatrix(model.getMetric(), JSON.stringify({ ...scope, host: scope.host.length > 1 ? scope.host : [] }), model.isApplicationOnly());
    if (matrix !== this.matrix) [this.matrix, this.cursor] = [matrix, { row: 0, column: 0 }];
    const top = matrix.rows.at(0);
    this.summary.textContent = top?.excess === 0 ? "No host exceeds the median by more than noise." : top
      ? `Largest difference: ${top.outlier.name} has ${formatPercent(top.shares[top.outlier.index])} in ${splitName(model.data.frames[top.frame].name)[1]}, against a median of ${formatPercent(top.median)}.`
      : `No ${model.getMetric().name} matches the filters.`;
    const sparseHostCount = matrix.hosts.filter((host) => !host.isComparable).length;
    const sparseHostNote = sparseHostCount > 0 ? ` Not coloured: ${formatCount(sparseHostCount, "host")} with fewer than ${MIN_HOST_SAMPLE_COUNT} samples.` : "";
    setChildren(
      this.statusLine,
      createElement("p", { class: "hint" }, `Each function's self share on each host. Click a cell to compare that host with the others.${sparseHostNote}`),
      createElement("p", { class: "legend" }, createElement("span", { class: "swatch grew" }, "above the median"), createElement("span", { class: "swatch shrank" }, "below")),
      renderPrecisionNote(model),
    );
    for (const component of this.components) component.render();
    this.pane.redraw();
  }

  /**
   * Returns the columns' edges. The least typical hosts keep a labelled column, and the others share
   * the remaining width. Those that do not fit are omitted.
   */
  computeLayout() {
    const { width } = this.pane;
    const hostCount = this.matrix.hosts.length;
    const [left, rightMargin] = width < 700 ? [width * 0.4, 0] : [Math.min(width * 0.25, 300), 170];
    const availableWidth = width - left - rightMargin;
    const wideCount = hostCount * MIN_WIDE_CELL_WIDTH <= availableWidth ? hostCount : Math.floor(availableWidth / 2 / MIN_WIDE_CELL_WIDTH);
    const wideWidth = wideCount === hostCount ? Math.min(availableWidth / hostCount, MAX_CELL_WIDTH) : MIN_WIDE_CELL_WIDTH;
    const remainingWidth = availableWidth - wideCount * wideWidth;
    const narrowCount = Math.max(Math.min(hostCount - wideCount, Math.floor(remainingWidth)), 0);
    const edges = [Math.round(left)];
    for (let count = 1; count <= wideCount; count++) edges.push(Math.round(left + count * wideWidth));
    for (let count = 1; count <= narrowCount; count++) edges.push(Math.round(left + wideCount * wideWidth + (count * remainingWidth) / narrowCount));
    return { edges, wideCount, columnCount: wideCount + narrowCount, left: edges[0], right: edges[edges.length - 1], rightMargin };
  }

  /** @param {CanvasRenderingContext2D} context @param {Palette} palette */
  draw(context, palette) {
    const { pane, model, matrix } = this;
    const { edges, wideCount, columnCount, left, right, rightMargin } = this.computeLayout();
    pane.setContentHeight(HEADER_HEIGHT + matrix.rows.length * CELL_HEIGHT);
    const colorRange = Math.max(matrix.rows.at(0)?.excess ?? 0, MIN_COLOR_RANGE);
    for (const [index, { frame, shares, median, outlier, excess }] of matrix.rows.entries()) {
      const y = HEADER_HEIGHT + index * CELL_HEIGHT - pane.scrollTop;
      if (y + CELL_HEIGHT < HEADER_HEIGHT || y > pane.height) continue;
      const textY = y + CELL_HEIGHT / 2;
      context.fillStyle = palette.wash;
      context.fillRect(left, y, right - left, CELL_HEIGHT - 1);
      for (const [column, host] of matrix.hosts.slice(0, columnCount).entries()) {
        const [x, width] = [edges[column], edges[column + 1] - edges[column]];
        const difference = computeExcess({ shares, median }, host);
        context.fillStyle = difference > 0 ? palette.grew : palette.shrank;
        context.globalAlpha = host.isComparable ? Math.min(Math.abs(difference) / colorRange, 1) : 0;
        context.fillRect(x, y, width, CELL_HEIGHT - 1);
        context.globalAlpha = 1;
        if (width >= 8) context.clearRect(x + width - 1, y, 1, CELL_HEIGHT);
        if (column >= wideCount) continue;
        context.fillStyle = shares[host.index] > 0 ? palette.text : palette.quiet;
        context.textAlign = "center";
        context.fillText(shares[host.index] > 0 ? formatPercent(shares[host.index]) : "–", x + width / 2, textY);
      }
      context.textAlign = "left";
      context.fillStyle = model.data.frames[frame].name === model.state.function ? palette.accent : palette.text;
      context.fillText(fitText(context, splitName(model.data.frames[frame].name, left < 200 ? 1 : 2)[1], left - 12), 4, textY);
      context.fillStyle = excess >= 0.05 ? palette.text : palette.quiet;
      if (rightMargin > 0 && excess > 0) context.fillText(fitText(context, `${formatPoints(excess)}  ${outlier.name}`, rightMargin - 12), right + 10, textY);
    }
    if (pane.canvas.matches(":focus-visible")) {
      Object.assign(context, { strokeStyle: palette.text, lineWidth: 2 });
      const { row, column } = this.cursor;
      context.strokeRect(edges[column], HEADER_HEIGHT + row * CELL_HEIGHT - pane.scrollTop, edges[column + 1] - edges[column] - 1, CELL_HEIGHT - 1);
    }
    this.drawHeader(context, palette);
  }

  /** @param {CanvasRenderingContext2D} context @param {Palette} palette */
  drawHeader(context, palette) {
    const { hosts } = this.matrix;
    const { edges, wideCount, columnCount, right, rightMargin } = this.computeLayout();
    if (hosts.length === 0) return;
    context.clearRect(0, 0, this.pane.width, HEADER_HEIGHT);
    context.fillStyle = palette.quiet;
    if (rightMargin > 0) context.fillText("Highest above median", right + 10, HEADER_HEIGHT / 2);
    context.textAlign = "center";
    if (wideCount < hosts.length) {
      const label = columnCount < hosts.length ? `${columnCount - wideCount} of ${hosts.length - wideCount} more` : formatCount(hosts.length - wideCount, "more typical host");
      context.fillText(fitText(context, label, right - edges[wideCount]), (edges[wideCount] + right) / 2, HEADER_HEIGHT / 2);
    }
    for (const [column, { name }] of hosts.slice(0, wideCount).entries()) {
      // Host names usually differ at their end.
      let label = name;
      while (label.length > 2 && context.measureText(label).width > edges[column + 1] - edges[column] - 2) label = `…${label.slice(2)}`;
      context.fillStyle = this.model.state.host.includes(name) ? palette.accent : palette.text;
      context.fillText(label, (edges[column] + edges[column + 1]) / 2, HEADER_HEIGHT / 2);
    }
  }

  /**
   * A row's labels stand for its highest cell.
   * @param {MouseEvent} event @returns {Cell | null}
   */
  findCellAt({ offsetX, offsetY }) {
    const row = Math.floor((offsetY + this.pane.scrollTop - HEADER_HEIGHT) / CELL_HEIGHT);
    const column = this.computeLayout().edges.findIndex((edge) => edge > offsetX) - 1;
    if (offsetY < HEADER_HEIGHT || row >= this.matrix.rows.length) return null;
    return { row, column: column >= 0 ? column : this.matrix.hosts.indexOf(this.matrix.rows[row].outlier) };
  }

  /** @param {Cell} cell */
  describeCell(cell) {
    const [{ frame, shares, median }, host] = [this.matrix.rows[cell.row], this.matrix.hosts[cell.column]];
    const total = formatAmount(host.total, this.model.getMetric().unit);
    return [this.model.data.frames[frame].name, `${host.name}: ${formatPercent(shares[host.index])} of ${total}`, `Median host: ${formatPercent(median)}`];
  }

  /** @param {PointerEvent} event */
  showDetails(event) {
    const cell = this.findCellAt(event);
    this.pane.canvas.style.cursor = cell ? "pointer" : "";
    if (!cell || event.pointerType === "touch") return hideTooltip();
    showTooltip(event, this.describeCell(cell));
  }

  /** @param {Cell | null} cell */
  openCell(cell) {
    if (!cell) return;
    hideTooltip();
    const { name } = this.model.data.frames[this.matrix.rows[cell.row].frame];
    this.model.update({ view: "", mode: "", zoom: "", match: "", host: [this.matrix.hosts[cell.column].name], against: "others", function: name });
  }

  /** @param {KeyboardEvent} event */
  handleKey(event) {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (this.matrix.rows.length === 0 || event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") this.openCell(this.cursor);
    if (!step) return;
    event.preventDefault();
    const { columnCount } = this.computeLayout();
    const [row, column] = [this.cursor.row + step[0], this.cursor.column + step[1]];
    if (row >= 0 && row < this.matrix.rows.length && column >= 0 && column < columnCount) this.cursor = { row, column };
    this.announcement.textContent = this.describeCell(this.cursor).join(". ");
    this.pane.scrollToRange(this.cursor.row * CELL_HEIGHT, HEADER_HEIGHT + (this.cursor.row + 1) * CELL_HEIGHT);
    this.pane.redraw();
  }
}
