// @ts-check
// Holds the report and the view state, and derives what the views show. Each result is cached until
// the part of the state that it depends on changes.

import { buildBucketMask, buildThreadMask, getScope, resolveComparison } from "./filters.js";
import { Graph } from "./graph.js";
import { memoize } from "./memoize.js";
import { FOLDED_ROOT_FRAME, ROOT_FRAME } from "./payload.js";
import { listMatches, matchFrames, sumMatches } from "./search.js";
import { DEFAULT_STATE } from "./state.js";
import { APPLICATION_FLAG, attributeNodes } from "./tree.js";
import { allocateWeights, buildStackMask, computeFunctionCosts, computeWeights, sumByHostAndBucket } from "./weights.js";

/** @import { Scope } from "./filters.js" */
/** @import { GraphMode } from "./graph.js" */
/** @import { Metric, ReportData } from "./payload.js" */
/** @import { State } from "./state.js" */
/** @import { Weights } from "./weights.js" */

/** @typedef {{ element: HTMLElement, render: () => void }} Component */

/** @type {GraphMode[]} */
const GRAPH_MODES = ["top-down", "inverted", "callers", "callees"];

export class Model {
  state = DEFAULT_STATE;

  /** @param {ReportData} data @param {(replacesHistoryEntry: boolean) => void} onChange */
  constructor(data, onChange) {
    this.data = data;
    this.onChange = onChange;
    this.cache = {
      weights: createWeightCache(data),
      baselineWeights: createWeightCache(data),
      attribution: memoize(attributeNodes),
      costs: memoize(computeFunctionCosts),
      baselineCosts: memoize(computeFunctionCosts),
      graph: memoize((/** @type {ConstructorParameters<typeof Graph>} */ ...values) => new Graph(...values)),
      frame: memoize((/** @type {string} */ name) => data.frames.findIndex((frame, index) => index > ROOT_FRAME && frame.name === name)),
      frameMask: memoize(matchFrames),
      matchWeight: memoize(sumMatches),
      applicationMatchWeight: memoize(sumMatches),
      matches: memoize(listMatches),
      stackMask: memoize(buildStackMask),
      threadMask: memoize((/** @type {string} */ scope) => buildThreadMask(data, JSON.parse(scope))),
      hostWeights: memoize(sumByHostAndBucket),
      selectedHostWeights: memoize(sumByHostAndBucket),
      hasApplicationCode: memoize((/** @type {Metric} */ { nodes }) => nodes.some((node) => data.tree.applicationCallers[node] > 0 || data.tree.flags[node] & APPLICATION_FLAG)),
    };
  }

  /**
   * `replacesHistoryEntry` is for steps that the Back button should skip, such as typing.
   * @param {Partial<State>} changes
   */
  update(changes, replacesHistoryEntry = false) {
    this.state = { ...this.state, ...changes };
    this.onChange(replacesHistoryEntry);
  }

  /** The report must have a metric. */
  getMetric() {
    return this.data.metrics.find((metric) => metric.id === this.state.metric) ?? this.data.metrics[0];
  }

  /** Returns the filters, without the time range if the metric has no times. */
  getScope() {
    const { untimedWeight, total } = this.getMetric();
    return { ...getScope(this.state), range: untimedWeight < total ? this.state.range : "" };
  }

  getWeights() {
    return this.cache.weights(this.getMetric(), JSON.stringify(this.getScope()));
  }

  /** Returns what the selection is compared with. A report with a baseline defaults to it. */
  getComparison() {
    const against = this.state.against || "baseline";
    const exists = against === "baseline" ? this.getMetric().baselineNodes.length > 0 : resolveComparison(this.data, this.getScope(), against);
    return exists ? against : "none";
  }

  /** Returns null without a comparison, or if its weight is 0. */
  getBaselineWeights() {
    const against = this.getComparison();
    if (against === "none") return null;
    const scope = resolveComparison(this.data, this.getScope(), against) ?? "baseline";
    const weights = this.cache.baselineWeights(this.getMetric(), JSON.stringify(scope));
    return weights.total[0] > 0 ? weights : null;
  }

  hasApplicationCode() {
    return this.cache.hasApplicationCode(this.getMetric());
  }

  isApplicationOnly() {
    return this.state.code !== "all" && this.hasApplicationCode();
  }

  getAttribution() {
    return this.cache.attribution(this.data.tree, this.data.frames.length, this.isApplicationOnly());
  }

  getCosts() {
    return this.cache.costs(this.data.tree, this.getWeights(), this.getAttribution());
  }

  getBaselineCosts() {
    const weights = this.getBaselineWeights();
    return weights && this.cache.baselineCosts(this.data.tree, weights, this.getAttribution());
  }

  /**
   * Returns -1 if the report has no such function.
   * @param {string} name
   */
  findFrame(name) {
    return name ? this.cache.frame(name) : -1;
  }

  getMode() {
    return GRAPH_MODES.find((mode) => mode === this.state.mode) ?? "top-down";
  }

  /** Returns the frame at the graph's root. Callers and callees default to the hottest function's. */
  getRootFrame() {
    if (this.getMode() === "top-down" || this.getMode() === "inverted") return ROOT_FRAME;
    const frame = this.findFrame(this.state.root);
    if (frame > FOLDED_ROOT_FRAME) return frame;
    const { self } = this.getCosts();
    return self.reduce((hottest, weight, index) => (index > FOLDED_ROOT_FRAME && weight > self[hottest] ? index : hottest), self.length - 1);
  }

  getGraph() {
    return this.cache.graph(this.data, this.getAttribution(), this.getMode(), this.getRootFrame(), this.getWeights(), this.getCosts(), this.getBaselineWeights(), this.getBaselineCosts());
  }

  /** Returns 1 for each frame that matches the search, or null without a search. */
  getFrameMask() {
    return this.state.search ? this.cache.frameMask(this.data.frames, this.state.search) : null;
  }

  /**
   * Returns the weight of the stacks with a match, in all frames or only in application code.
   * @param {boolean} isApplicationOnly
   */
  getMatchWeight(isApplicationOnly) {
    const frameMask = this.getFrameMask();
    const sum = isApplicationOnly ? this.cache.applicationMatchWeight : this.cache.matchWeight;
    return frameMask ? sum(this.data.tree, this.getWeights(), frameMask, isApplicationOnly) : 0;
  }

  getMatches() {
    const frameMask = this.getFrameMask();
    return frameMask ? this.cache.matches(this.getGraph(), frameMask) : [];
  }

  /** Returns the zoom path of the selected function's heaviest frame, or the root's if it has none. */
  findFunctionPath() {
    const frame = this.findFrame(this.state.function);
    if (frame < 0 || this.data.metrics.length === 0) return "";
    const frameMask = new Uint8Array(this.data.frames.length).fill(1, frame, frame + 1);
    return listMatches(this.getGraph(), frameMask, 1).at(0)?.formatPath() ?? "";
  }

  /** Returns the mask of the process and thread filters alone, for the views that compare hosts. */
  getFleetThreadMask() {
    return this.cache.threadMask(JSON.stringify({ ...getScope(this.state), host: [], range: "" }));
  }

  /** Returns 1 for each stack that contains the selected function, if there is one. */
  getStackMask() {
    const frame = this.findFrame(this.state.function);
    return frame < 0 ? undefined : this.cache.stackMask(this.data.tree, frame);
  }

  /** Returns each host's weight in each bucket, and the selected function's part of it. */
  getHostWeights() {
    const [metric, threadMask, stackMask] = [this.getMetric(), this.getFleetThreadMask(), this.getStackMask()];
    return {
      all: this.cache.hostWeights(this.data, metric, threadMask),
      selected: stackMask && this.cache.selectedHostWeights(this.data, metric, threadMask, stackMask),
    };
  }
}

/**
 * Returns a function from a metric and a scope in JSON to weights. Each call overwrites the previous result.
 * @param {ReportData} data
 */
function createWeightCache(data) {
  /** @type {Weights | undefined} */
  let buffers;
  return memoize((/** @type {Metric} */ metric, /** @type {string} */ json) => {
    /** @type {Scope | "baseline"} */
    const scope = JSON.parse(json);
    const filter = scope === "baseline" ? scope : { threads: buildThreadMask(data, scope), buckets: buildBucketMask(data.time, scope.range) };
    buffers ??= allocateWeights(data.tree);
    return computeWeights(data.tree, metric, filter, buffers);
  });
}
