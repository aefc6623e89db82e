// @ts-check
// The view state, and its form in the URL's fragment. An empty value is the default, and is omitted.

export const DEFAULT_STATE = {
  view: "",
  /** The index of the selected finding. */
  finding: "",
  metric: "",
  /** @type {string[]} */
  host: [],
  process: "",
  pid: "",
  thread: "",
  tid: "",
  /** `FROM-TO`, in seconds after the start of the timeline. */
  range: "",
  /** `none`, `baseline`, `others`, `before`, `after`, `host:NAME` or `range:FROM-TO`. */
  against: "",
  mode: "",
  /** `all` shows library and runtime frames. */
  code: "",
  /** The function whose callers or callees are shown. */
  root: "",
  /** The selected function. */
  function: "",
  zoom: "",
  search: "",
  /** The number of the current search match, from 1. */
  match: "",
  /** The metric or counter in the timeline's host rows. */
  series: "",
  /** The selected route, endpoint or GC root. */
  row: "",
  /**
   * Each entry is `TABLE.COLUMN.DIRECTION`.
   * @type {string[]}
   */
  sort: [],
  /** `hidden` hides the findings. */
  sidebar: "",
  /** `graph` gives the flame graph the whole height. */
  layout: "",
  theme: "",
};

/** @typedef {typeof DEFAULT_STATE} State */

/** @param {string} fragment @returns {State} */
export function parseState(fragment) {
  const parameters = new URLSearchParams(fragment);
  const entries = Object.entries(DEFAULT_STATE).map(([key, value]) => [key, Array.isArray(value) ? parameters.getAll(key) : (parameters.get(key) ?? "")]);
  return Object.fromEntries(entries);
}

/** @param {State} state */
export function formatState(state) {
  const parameters = new URLSearchParams();
  for (const [key, values] of Object.entries(state)) {
    for (const value of [values].flat().filter(Boolean)) parameters.append(key, value);
  }
  return parameters.toString();
}

/**
 * Writes `state` to the URL. In a frame, it also goes to the parent, which owns the history.
 * @param {State} state @param {boolean} replacesEntry
 */
export function publishState(state, replacesEntry) {
  const fragment = formatState(state);
  const isFramed = window.parent !== window;
  if (isFramed) window.parent.postMessage({ type: "fleetcap-view", state: fragment }, "*");
  if (fragment === location.hash.slice(1)) return;
  try {
    history[replacesEntry || isFramed ? "replaceState" : "pushState"](null, "", `#${fragment}`);
  } catch (error) {
    // Browsers limit the rate of history updates. The next update has the whole state again.
    if (!(error instanceof DOMException)) throw error;
  }
}
