// @ts-check
// A canvas that covers the visible part of a scrolling area, with the theme's colours and a tooltip.

import { createElement, setChildren } from "./dom.js";
import { memoize } from "./memoize.js";

const COLOR_NAMES = /** @type {const} */ ([
  ...["card", "text", "quiet", "rule", "wash", "accent", "warn", "grew", "shrank", "same", "series", "match"],
  ...["application", "library", "runtime", "kernel", "type"],
]);

/** @typedef {Record<string, string>} Palette The value of each colour variable in `COLOR_NAMES`. */

export const DARK_THEME_QUERY = matchMedia("(prefers-color-scheme: dark)");

const resolvePalette = memoize((/** @type {unknown[]} */ ..._theme) => {
  const probe = document.body.appendChild(createElement("span"));
  const entries = COLOR_NAMES.map((name) => {
    probe.style.color = `var(--${name})`;
    return [name, getComputedStyle(probe).color];
  });
  probe.remove();
  return /** @type {Palette} */ (Object.fromEntries(entries));
});

const tooltip = createElement("div", { class: "tooltip", role: "tooltip", hidden: true });

/** @param {MouseEvent} event @param {string[]} texts The title, and then each line. */
export function showTooltip(event, [title, ...lines]) {
  const MARGIN = 14;
  if (!tooltip.isConnected) document.body.append(tooltip);
  setChildren(tooltip, createElement("b", {}, title), lines.map((line) => createElement("p", {}, line)));
  tooltip.hidden = false;
  const { offsetWidth, offsetHeight } = tooltip;
  const x = Math.max(Math.min(event.clientX + MARGIN, innerWidth - offsetWidth - MARGIN), 0);
  const y = event.clientY + MARGIN + offsetHeight < innerHeight ? event.clientY + MARGIN : event.clientY - MARGIN - offsetHeight;
  tooltip.style.translate = `${x}px ${y}px`;
}

export function hideTooltip() {
  tooltip.hidden = true;
}

export class CanvasPane {
  width = 0;
  height = 0;
  scrollTop = 0;

  /**
   * `draw` uses CSS pixels from the top of the visible part, and subtracts `scrollTop` itself.
   * @param {string} label @param {(context: CanvasRenderingContext2D, palette: Palette) => void} draw
   */
  constructor(label, draw) {
    this.draw = draw;
    this.canvas = createElement("canvas", { tabindex: 0, role: "application", "aria-label": label, onpointerleave: hideTooltip });
    this.content = createElement("div", {}, this.canvas);
    this.element = createElement("div", { class: "pane", tabindex: -1, onscroll: () => this.measure() }, this.content);
    new ResizeObserver(() => this.measure()).observe(this.element);
  }

  measure() {
    this.width = this.element.clientWidth;
    this.height = this.element.clientHeight;
    this.scrollTop = this.element.scrollTop;
    this.redraw();
  }

  /** @param {number} height */
  setContentHeight(height) {
    this.content.style.height = `${height}px`;
  }

  /**
   * Scrolls as little as possible to show the content from `top` to `bottom`.
   * @param {number} top @param {number} bottom
   */
  scrollToRange(top, bottom) {
    const scrollTop = Math.min(Math.max(this.scrollTop, bottom - this.height), top);
    if (scrollTop === this.scrollTop) return;
    this.element.scrollTop = scrollTop;
    this.scrollTop = this.element.scrollTop;
  }

  redraw() {
    const { canvas, width, height } = this;
    const context = canvas.getContext("2d");
    if (!context || width === 0 || !canvas.isConnected) return;
    const [pixelWidth, pixelHeight] = [width, height].map((length) => Math.round(length * devicePixelRatio));
    if (canvas.width !== pixelWidth || canvas.height !== pixelHeight) Object.assign(canvas, { width: pixelWidth, height: pixelHeight });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    context.reset();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "12px Inter, system-ui, sans-serif";
    context.textBaseline = "middle";
    this.draw(context, resolvePalette(document.documentElement.dataset.theme, DARK_THEME_QUERY.matches));
  }
}

/**
 * Truncates `text` with an ellipsis to fit `maxWidth`.
 * @param {CanvasRenderingContext2D} context @param {string} text @param {number} maxWidth
 */
export function fitText(context, text, maxWidth) {
  let fitted = text;
  let { length } = text;
  for (let { width } = context.measureText(text); width > maxWidth; width = context.measureText(fitted).width) {
    length = Math.min(Math.floor((length * maxWidth) / width), length - 1);
    if (length < 2) return "";
    fitted = `${text.slice(0, length)}…`;
  }
  return fitted;
}
