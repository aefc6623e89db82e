// @ts-check
// Draws tracks over a time axis with marks, and selects a time range by dragging or with the keyboard.

import { CanvasPane, fitText, hideTooltip, showTooltip } from "./canvas.js";
import { createElement } from "./dom.js";
import { describeRange, encodeRange, parseRange } from "./filters.js";
import { formatOffset, formatUtc } from "./format.js";

/** @import { Palette } from "./canvas.js" */
/** @import { BucketRange } from "./filters.js" */
/** @import { Model } from "./model.js" */

/** @typedef {{ x: number, y: number, bucketWidth: number, height: number }} PlotArea */

/**
 * @typedef {object} Track
 * @property {string} label
 * @property {string} [caption] A second line under the label.
 * @property {number} height
 * @property {boolean} isSelected
 * @property {(context: CanvasRenderingContext2D, palette: Palette, area: PlotArea) => void} draw
 * @property {(bucket: number) => string[]} describeBucket
 * @property {(event: MouseEvent) => void} onLabelClick
 */

const AXIS_HEIGHT = 20;
const MIN_DRAG_PIXELS = 4;

export class Timeline {
  /** @type {Track[]} */
  tracks = [];
  /**
   * The offsets at which a drag began and currently is. With Shift, it selects the range to compare with.
   * @type {{ startX: number, x: number, isComparison: boolean } | null}
   */
  drag = null;

  /** @param {Model} model @param {string} label */
  constructor(model, label) {
    this.model = model;
    this.pane = new CanvasPane(`${label}. Drag to select a time range. Arrow keys move it, and with Shift resize it.`, (context, palette) => this.draw(context, palette));
    this.element = createElement("div", { class: "timeline" }, this.pane.element);
    const { canvas } = this.pane;
    canvas.addEventListener("pointerdown", (event) => this.startDrag(event));
    canvas.addEventListener("pointermove", (event) => this.movePointer(event));
    canvas.addEventListener("pointerup", (event) => this.finishDrag(event));
    canvas.addEventListener("pointercancel", () => this.cancelDrag());
    canvas.addEventListener("keydown", (event) => this.handleKey(event));
  }

  /** @param {Track[]} tracks */
  setTracks(tracks) {
    const findSelectedLabel = () => this.tracks.findLast((track) => track.isSelected)?.label;
    const previousLabel = findSelectedLabel();
    this.tracks = tracks;
    const height = this.getTrackTop(tracks.length) + 2;
    this.element.hidden = tracks.length === 0;
    this.element.style.setProperty("--height", `${height}px`);
    this.pane.setContentHeight(height);
    const index = tracks.findLastIndex((track) => track.isSelected);
    if (index >= 0 && findSelectedLabel() !== previousLabel) this.pane.scrollToRange(this.getTrackTop(index) - AXIS_HEIGHT, this.getTrackTop(index + 1));
    this.pane.redraw();
  }

  /** @param {number} index */
  getTrackTop(index) {
    return this.tracks.slice(0, index).reduce((top, track) => top + track.height, AXIS_HEIGHT);
  }

  getLabelWidth() {
    return this.pane.width < 600 ? 108 : 140;
  }

  getBucketWidth() {
    return (this.pane.width - this.getLabelWidth()) / this.model.data.time.bucketCount;
  }

  /** @param {number} x */
  findBucketAt(x) {
    return Math.min(Math.max(Math.floor((x - this.getLabelWidth()) / this.getBucketWidth()) + 1, 1), this.model.data.time.bucketCount);
  }

  /** @param {number} y */
  findTrackAt(y) {
    let bottom = AXIS_HEIGHT - this.pane.scrollTop;
    for (const track of y < AXIS_HEIGHT ? [] : this.tracks) {
      bottom += track.height;
      if (y < bottom) return track;
    }
  }

  /** @returns {BucketRange | null} */
  getDraggedRange() {
    const { drag } = this;
    if (!drag || Math.abs(drag.x - drag.startX) < MIN_DRAG_PIXELS) return null;
    return [this.findBucketAt(Math.min(drag.startX, drag.x)), this.findBucketAt(Math.max(drag.startX, drag.x))];
  }

  /** @param {CanvasRenderingContext2D} context @param {Palette} palette */
  draw(context, palette) {
    const { pane } = this;
    const [x, bucketWidth] = [this.getLabelWidth(), this.getBucketWidth()];
    if (this.tracks.length === 0) return;
    let y = AXIS_HEIGHT - pane.scrollTop;
    for (const track of this.tracks) {
      if (y + track.height > AXIS_HEIGHT && y < pane.height) {
        context.fillStyle = track.isSelected ? palette.wash : palette.card;
        context.fillRect(0, y, pane.width, track.height);
        context.fillStyle = palette.rule;
        context.fillRect(0, y + track.height - 1, pane.width, 1);
        context.fillStyle = track.isSelected ? palette.accent : palette.text;
        context.fillText(fitText(context, track.label, x - 10), 4, y + track.height / 2 - (track.caption ? 7 : 0));
        context.fillStyle = palette.quiet;
        if (track.caption) context.fillText(fitText(context, track.caption, x - 10), 4, y + track.height / 2 + 8);
        context.save();
        track.draw(context, palette, { x, y: y + 3, bucketWidth, height: track.height - 4 });
        context.restore();
      }
      y += track.height;
    }
    this.drawRanges(context, palette, Math.min(y, pane.height));
    this.drawAxis(context, palette);
    this.drawMarks(context, palette, Math.min(y, pane.height));
  }

  /** @param {CanvasRenderingContext2D} context @param {Palette} palette @param {number} height */
  drawRanges(context, palette, height) {
    const { state, data } = this.model;
    const draggedRange = this.getDraggedRange();
    const range = (!this.drag?.isComparison && draggedRange) || parseRange(data.time, state.range);
    const comparedRange = (this.drag?.isComparison && draggedRange) || (state.against.startsWith("range:") && parseRange(data.time, state.against.slice("range:".length)));
    /** @param {BucketRange} buckets */
    const getEdges = ([first, last]) => [first - 1, last].map((bucket) => Math.round(this.getLabelWidth() + bucket * this.getBucketWidth()));
    context.save();
    if (range) {
      const [left, right] = getEdges(range);
      context.globalAlpha = 0.65;
      context.fillStyle = palette.card;
      context.fillRect(this.getLabelWidth(), 0, left - this.getLabelWidth(), height);
      context.fillRect(right, 0, this.pane.width - right, height);
    }
    for (const [buckets, color, dashes] of /** @type {const} */ ([[range, palette.accent, []], [comparedRange, palette.text, [4, 3]]])) {
      if (!buckets) continue;
      const [left, right] = getEdges(buckets);
      Object.assign(context, { globalAlpha: 1, strokeStyle: color, lineWidth: 2 });
      context.setLineDash([...dashes]);
      context.strokeRect(left + 1, AXIS_HEIGHT + 1, right - left - 2, height - AXIS_HEIGHT - 2);
    }
    context.restore();
  }

  /** @param {CanvasRenderingContext2D} context @param {Palette} palette */
  drawAxis(context, palette) {
    const { stepMs, bucketCount } = this.model.data.time;
    const pixelsPerSecond = (this.getBucketWidth() * 1000) / stepMs;
    const minInterval = 64 / pixelsPerSecond;
    const interval = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800].find((seconds) => seconds >= minInterval) ?? Math.ceil(minInterval / 3600) * 3600;
    context.fillStyle = palette.card;
    context.fillRect(0, 0, this.pane.width, AXIS_HEIGHT);
    context.fillStyle = palette.quiet;
    for (let seconds = 0; seconds < (bucketCount * stepMs) / 1000; seconds += interval) {
      const x = Math.round(this.getLabelWidth() + seconds * pixelsPerSecond);
      const label = formatOffset(seconds);
      context.fillRect(x, 6, 1, AXIS_HEIGHT - 6);
      if (x + 4 + context.measureText(label).width < this.pane.width) context.fillText(label, x + 4, AXIS_HEIGHT / 2);
    }
  }

  /** @param {CanvasRenderingContext2D} context @param {Palette} palette @param {number} height */
  drawMarks(context, palette, height) {
    const { marks, time } = this.model.data;
    for (const mark of marks) {
      const x = Math.round(this.getLabelWidth() + ((mark.time_ms - time.startMs) / time.stepMs) * this.getBucketWidth());
      if (x < this.getLabelWidth() || x > this.pane.width) continue;
      const label = fitText(context, mark.text, 160);
      const width = context.measureText(label).width + 10;
      const left = Math.min(x, this.pane.width - width);
      context.fillStyle = palette.warn;
      context.fillRect(x, 2, 1.5, height - 2);
      context.fillRect(left, 2, width, AXIS_HEIGHT - 4);
      context.fillStyle = palette.card;
      context.fillText(label, left + 5, AXIS_HEIGHT / 2);
    }
  }

  /** @param {PointerEvent} event */
  startDrag(event) {
    if (event.button !== 0 || event.offsetX < this.getLabelWidth()) return;
    this.drag = { startX: event.offsetX, x: event.offsetX, isComparison: event.shiftKey };
    this.pane.canvas.setPointerCapture(event.pointerId);
  }

  cancelDrag() {
    this.drag = null;
    hideTooltip();
    this.pane.redraw();
  }

  /** @param {PointerEvent} event */
  movePointer(event) {
    const { time, marks } = this.model.data;
    const isOnLabel = !this.drag && event.offsetX < this.getLabelWidth();
    const [track, bucket] = [this.findTrackAt(event.offsetY), this.findBucketAt(event.offsetX)];
    this.pane.canvas.style.cursor = isOnLabel ? "pointer" : "crosshair";
    if (this.drag) {
      this.drag.x = event.offsetX;
      this.pane.redraw();
    }
    if (isOnLabel) return track ? showTooltip(event, [track.label]) : hideTooltip();
    const startMs = time.startMs + (bucket - 1) * time.stepMs;
    const markTexts = marks.filter((mark) => mark.time_ms >= startMs && mark.time_ms < startMs + time.stepMs).map((mark) => `Mark: ${mark.text}`);
    const lines = this.drag ? [] : [formatUtc(startMs), ...markTexts, ...(track?.describeBucket(bucket) ?? [])];
    const title = describeRange(encodeRange(time, this.getDraggedRange() ?? [bucket, bucket]));
    showTooltip(event, [title, ...lines]);
  }

  /** @param {PointerEvent} event */
  finishDrag(event) {
    const { drag, model } = this;
    if (!drag) {
      if (event.button === 0 && event.offsetX < this.getLabelWidth()) this.findTrackAt(event.offsetY)?.onLabelClick(event);
      return;
    }
    drag.x = event.offsetX;
    const buckets = this.getDraggedRange();
    const range = buckets ? encodeRange(model.data.time, buckets) : "";
    this.drag = null;
    hideTooltip();
    model.update(drag.isComparison ? { against: range && `range:${range}` } : { range, match: "" });
  }

  /** @param {KeyboardEvent} event */
  handleKey(event) {
    const { time } = this.model.data;
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const range = parseRange(time, this.model.state.range);
    const [first, last] = range ? [range[0] + (event.shiftKey ? 0 : step), range[1] + step] : [1, 1];
    if (first >= 1 && first <= last && last <= time.bucketCount) this.model.update({ range: encodeRange(time, [first, last]), match: "" }, true);
  }
}
