// @ts-check
// Draws the model's call graph, and zooms it by pointer and keyboard.

import { CanvasPane, fitText, hideTooltip, showTooltip } from "./canvas.js";
import { createElement } from "./dom.js";
import { describeComparison } from "./filters.js";
import { formatAmount, formatPercent, formatPoints, splitName } from "./format.js";
import { memoize } from "./memoize.js";
import { FOLDED_ROOT_FRAME, ROOT_FRAME } from "./payload.js";

/** @import { Palette } from "./canvas.js" */
/** @import { Graph, GraphNode } from "./graph.js" */
/** @import { Model } from "./model.js" */

/** @typedef {{ node: GraphNode, x: number, width: number }} FrameBox `x` and `width` are shares of the canvas. */

const FRAME_HEIGHT = 21;
/** Narrower frames are not drawn. It is a share of the width. */
const MIN_FRAME_WIDTH = 1 / 1200;
/** The area grows to fit the frames of this width. Deeper, narrower ones need scrolling. */
const MIN_WIDE_FRAME_WIDTH = 0.015;
/** The stacks without application code get at most this much, unless there are no others. */
const MAX_FOLDED_ROOT_WIDTH = 0.15;
const MIN_SATURATED_WIDTH = 0.04;
const MAX_LEVEL_COUNT = 2000;

export class FlameGraph {
  /** @type {FrameBox[][]} */
  levels = [];
  /** @type {GraphNode | null} */
  zoomNode = null;
  /**
   * The node that the arrow keys move.
   * @type {GraphNode | null}
   */
  cursor = null;
  layOut = memoize(layOutLevels);

  /** @param {Model} model */
  constructor(model) {
    this.model = model;
    this.pane = new CanvasPane("Flame graph. Arrow keys move between frames, Enter zooms in, and Escape zooms out.", (context, palette) => this.draw(context, palette));
    this.announcement = createElement("p", { class: "visually-hidden", "aria-live": "polite" });
    this.element = createElement("div", { class: "flame-graph" }, this.pane.element, this.announcement);
    const { canvas } = this.pane;
    canvas.addEventListener("pointermove", (event) => this.showDetails(event));
    canvas.addEventListener("click", (event) => this.zoomTo(this.findNodeAt(event)));
    canvas.addEventListener("keydown", (event) => this.handleKey(event));
  }

  render() {
    const graph = this.model.getGraph();
    const zoomNode = graph.findNode(this.model.state.zoom);
    const levels = this.layOut(graph, zoomNode);
    if (levels !== this.levels) {
      // Zooming does not shrink the area, which would move the tables under the pointer.
      const minHeight = zoomNode.parent && this.zoomNode ? Number.parseFloat(this.element.style.getPropertyValue("--height")) : 0;
      [this.levels, this.zoomNode, this.cursor] = [levels, zoomNode, zoomNode];
      const wideLevelCount = levels.findLastIndex((boxes) => boxes.some((box) => box.width >= MIN_WIDE_FRAME_WIDTH)) + 1;
      const zoomTop = (zoomNode.listPath().length - 1) * FRAME_HEIGHT;
      this.element.style.setProperty("--height", `${Math.max(minHeight, (wideLevelCount + 1.5) * FRAME_HEIGHT)}px`);
      this.pane.setContentHeight(levels.length * FRAME_HEIGHT);
      if (zoomNode.parent || this.pane.scrollTop > 0) this.pane.scrollToRange(Math.max(zoomTop - FRAME_HEIGHT, 0), zoomTop + 8 * FRAME_HEIGHT);
    }
    this.pane.redraw();
  }

  /** @param {CanvasRenderingContext2D} context @param {Palette} palette */
  draw(context, palette) {
    const { model, pane } = this;
    if (!this.zoomNode) return;
    const [graph, frameMask, selectedFrame] = [model.getGraph(), model.getFrameMask(), model.findFrame(model.state.function)];
    const zoomLevel = this.zoomNode.listPath().length - 1;
    const lastLevel = Math.min(this.levels.length - 1, (pane.scrollTop + pane.height) / FRAME_HEIGHT);
    for (let level = Math.floor(pane.scrollTop / FRAME_HEIGHT); level <= lastLevel; level++) {
      for (const { node, ...box } of this.levels[level]) {
        const x = Math.round(box.x * pane.width);
        const width = Math.max(Math.round((box.x + box.width) * pane.width) - x - 1, 1);
        const [y, height] = [level * FRAME_HEIGHT - pane.scrollTop, FRAME_HEIGHT - 1];
        const isDimmed = frameMask ? !frameMask[node.frame] : level < zoomLevel;
        for (const [color, alpha] of this.listColorLayers(graph, node, palette, frameMask?.[node.frame] === 1)) {
          context.fillStyle = color;
          context.globalAlpha = alpha * (isDimmed ? 0.35 : 1);
          context.fillRect(x, y, width, height);
        }
        if (node.frame === FOLDED_ROOT_FRAME && box.width === MAX_FOLDED_ROOT_WIDTH) drawScaleBreak(context, palette, x + width - 14, y);
        context.globalAlpha = isDimmed ? 0.7 : 1;
        context.fillStyle = palette.text;
        if (width > 28) this.drawLabel(context, graph, node, x + 5, y + FRAME_HEIGHT / 2, width - 10);
        if (node.frame === selectedFrame || (node === this.cursor && node !== this.zoomNode)) {
          context.globalAlpha = 1;
          context.strokeStyle = palette.text;
          context.lineWidth = node === this.cursor ? 2 : 1;
          context.strokeRect(x + context.lineWidth / 2, y + context.lineWidth / 2, width - context.lineWidth, height - context.lineWidth);
        }
      }
    }
  }

  /**
   * Returns colours and their opacities: the category's, or in a comparison that of the change.
   * @param {Graph} graph @param {GraphNode} node @param {Palette} palette @param {boolean} isMatch @returns {[string, number][]}
   */
  listColorLayers(graph, node, palette, isMatch) {
    if (graph.baseline) {
      const [share, baselineShare] = [node.weight / graph.weights.total[0], node.baselineWeight / graph.baseline.total[0]];
      // A narrow frame stays pale, because a few samples are enough to double it.
      const minShare = (MIN_SATURATED_WIDTH * (this.zoomNode ?? node).weight) / graph.weights.total[0];
      const relativeChange = (share - baselineShare) / Math.max(share, baselineShare, minShare);
      return [[palette.same, 1], [relativeChange > 0 ? palette.grew : palette.shrank, Math.abs(relativeChange) || 0]];
    }
    if (isMatch) return [[palette.match, 1]];
    if (node.frame === ROOT_FRAME) return [[palette.same, 1]];
    // Three shades tell neighbouring functions apart.
    return [[palette[this.model.data.frames[node.frame].category], 1 - (node.frame % 3) * 0.11]];
  }

  /**
   * @param {CanvasRenderingContext2D} context @param {Graph} graph @param {GraphNode} node
   * @param {number} x @param {number} y @param {number} width
   */
  drawLabel(context, graph, node, x, y, width) {
    const { name, category } = this.model.data.frames[node.frame];
    const prefix = node.isFolded && !this.zoomNode?.isFolded ? "▸ " : "";
    const shortName = prefix + splitName(name, category === "type" ? 1 : 2)[1];
    const share = node.weight / graph.weights.total[0];
    context.textAlign = "left";
    if (node.frame === FOLDED_ROOT_FRAME && prefix) {
      context.fillText(fitText(context, `${prefix}${formatPercent(share)} other code`, width - 10), x, y);
      return;
    }
    const isShortNameTooWide = context.measureText(shortName).width > width;
    const label = isShortNameTooWide ? prefix + fitText(context, splitName(name, 1)[1], width - context.measureText(prefix).width) : shortName;
    context.fillText(label, x, y);
    if (width < 130) return;
    const change = graph.baseline && node.frame !== ROOT_FRAME ? `  ${formatPoints(share - node.baselineWeight / graph.baseline.total[0])}` : "";
    const figures = formatPercent(share) + change;
    if (context.measureText(label + figures).width + 16 > width) return;
    context.textAlign = "right";
    context.globalAlpha *= 0.8;
    context.fillText(figures, x + width, y);
  }

  /** @param {MouseEvent} event */
  findNodeAt({ offsetX, offsetY }) {
    const x = offsetX / this.pane.width;
    const level = this.levels[Math.floor((offsetY + this.pane.scrollTop) / FRAME_HEIGHT)];
    return level?.find((box) => box.x <= x && x < box.x + box.width)?.node;
  }

  /** @param {PointerEvent} event */
  showDetails(event) {
    const node = this.findNodeAt(event);
    this.pane.canvas.style.cursor = node ? "pointer" : "";
    if (!node || event.pointerType === "touch") return hideTooltip();
    showTooltip(event, this.describeNode(node));
  }

  /** @param {GraphNode} node */
  describeNode(node) {
    const { model } = this;
    const [{ weights, baseline }, metric] = [model.getGraph(), model.getMetric()];
    const { name, module, category } = model.data.frames[node.frame];
    const lines = [name, `${formatPercent(node.weight / weights.total[0])} of ${metric.name}: ${formatAmount(node.weight, metric.unit)}`];
    if (baseline) lines.push(`${formatPercent(node.baselineWeight / baseline.total[0])} in ${describeComparison(model.getComparison())}`);
    if (node.frame > FOLDED_ROOT_FRAME) lines.push([category, module].filter(Boolean).join(" · "));
    if (node.isFolded && !this.zoomNode?.isFolded) lines.push(node.frame === FOLDED_ROOT_FRAME ? `Drawn at most ${MAX_FOLDED_ROOT_WIDTH * 100}% wide. Click to unfold.` : "Click to unfold.");
    return lines;
  }

  /** @param {GraphNode | null | undefined} node */
  zoomTo(node) {
    hideTooltip();
    if (node) this.model.update({ zoom: node.formatPath(), function: this.getFunctionName(node), match: "" });
  }

  /** @param {GraphNode} node */
  getFunctionName({ frame }) {
    return frame === ROOT_FRAME ? "" : this.model.data.frames[frame].name;
  }

  /** @param {KeyboardEvent} event */
  handleKey(event) {
    const { cursor } = this;
    if (!cursor || event.altKey || event.ctrlKey || event.metaKey) return;
    const level = cursor.listPath().length - 1;
    const neighbors = this.levels[level].map((box) => box.node);
    /** @type {Record<string, GraphNode | null | undefined>} */
    const targets = {
      ArrowUp: cursor.parent,
      ArrowDown: this.levels[level + 1]?.find((box) => box.node.parent === cursor)?.node,
      ArrowLeft: neighbors[neighbors.indexOf(cursor) - 1],
      ArrowRight: neighbors[neighbors.indexOf(cursor) + 1],
    };
    if (event.key === "Enter") this.zoomTo(cursor);
    if (!(event.key in targets)) return;
    event.preventDefault();
    const target = targets[event.key];
    if (!target) return;
    this.cursor = target;
    const top = (target.listPath().length - 1) * FRAME_HEIGHT;
    this.pane.scrollToRange(top, top + FRAME_HEIGHT);
    this.announcement.textContent = this.describeNode(target).join(". ");
    this.model.update({ function: this.getFunctionName(target) }, true);
  }
}

/**
 * Draws two slanted gaps, which mark a frame that is narrower than its share.
 * @param {CanvasRenderingContext2D} context @param {Palette} palette @param {number} x @param {number} y
 */
function drawScaleBreak(context, palette, x, y) {
  Object.assign(context, { globalAlpha: 1, strokeStyle: palette.card, lineWidth: 2 });
  context.beginPath();
  for (const left of [x, x + 5]) {
    context.moveTo(left + 5, y);
    context.lineTo(left, y + FRAME_HEIGHT - 1);
  }
  context.stroke();
}

/**
 * Returns the boxes of each level, with `zoomNode` and its ancestors at full width. A folded subtree
 * opens when `zoomNode` is in it.
 * @param {Graph} graph @param {GraphNode} zoomNode
 */
function layOutLevels(graph, zoomNode) {
  /** @type {FrameBox[][]} */
  const levels = zoomNode.listPath().map((node) => [{ node, x: 0, width: 1 }]);
  const foldedRoot = graph.getChildren(zoomNode).find((node) => node.frame === FOLDED_ROOT_FRAME);
  const otherWeight = zoomNode.weight - (foldedRoot?.weight ?? 0);
  const foldedWidth = otherWeight > 0 ? Math.min(1 - otherWeight / zoomNode.weight, MAX_FOLDED_ROOT_WIDTH) : 1;
  const scale = (1 - foldedWidth) / (otherWeight || 1);
  for (let count = 0; count < MAX_LEVEL_COUNT; count++) {
    const boxes = [];
    for (const parent of levels[levels.length - 1]) {
      if (parent.node.isFolded && !zoomNode.isFolded) continue;
      let { x } = parent;
      for (const node of graph.getChildren(parent.node)) {
        if (node === foldedRoot) continue;
        const width = node.weight * scale;
        if (width < MIN_FRAME_WIDTH) break;
        boxes.push({ node, x, width });
        x += width;
      }
    }
    if (count === 0 && foldedRoot && foldedWidth >= MIN_FRAME_WIDTH) boxes.push({ node: foldedRoot, x: 1 - foldedWidth, width: foldedWidth });
    if (boxes.length === 0) break;
    levels.push(boxes);
  }
  return zoomNode.weight > 0 ? levels : levels.slice(0, 1);
}
