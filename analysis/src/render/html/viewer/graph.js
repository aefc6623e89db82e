// @ts-check
// The call graph that the flame graph draws: a tree whose nodes are computed when they are first needed.
//
// A graph node merges the nodes of the stack tree that one path of frames reaches. With only application
// code, frames between application frames are skipped, and those after the last one form a folded subtree.

import { FOLDED_ROOT_FRAME, ROOT_FRAME } from "./payload.js";
import { findResponsibleNode, listOutermostNodes, UNFOLDED_FLAGS } from "./tree.js";

/** @import { ReportData } from "./payload.js" */
/** @import { Attribution } from "./tree.js" */
/** @import { FunctionCosts, Weights } from "./weights.js" */

/** @typedef {"top-down" | "inverted" | "callers" | "callees"} GraphMode */

export class GraphNode {
  weight = 0;
  baselineWeight = 0;
  /** @type {number[]} */
  members = [];
  /**
   * The weight and the baseline weight of each member, in a graph that leads to callers.
   * @type {number[]}
   */
  memberWeights = [];
  /** @type {GraphNode[] | null} */
  children = null;

  /** @param {number} frame @param {GraphNode | null} parent @param {boolean} isFolded */
  constructor(frame, parent, isFolded) {
    this.frame = frame;
    this.parent = parent;
    this.isFolded = isFolded;
  }

  /** Returns the nodes from the root to this one. */
  listPath() {
    /** @type {GraphNode[]} */
    const path = [this];
    for (let node = this.parent; node; node = node.parent) path.push(node);
    return path.reverse();
  }

  /** Returns the path in the form that `Graph.findNode` accepts. */
  formatPath() {
    return this.listPath().slice(1).map((node) => node.frame.toString(36)).join(".");
  }
}

export class Graph {
  /**
   * @param {ReportData} data @param {Attribution} attribution @param {GraphMode} mode @param {number} rootFrame
   * @param {Weights} weights @param {FunctionCosts} costs @param {Weights | null} baseline @param {FunctionCosts | null} baselineCosts
   */
  constructor(data, attribution, mode, rootFrame, weights, costs, baseline, baselineCosts) {
    this.tree = data.tree;
    this.weights = weights;
    this.baseline = baseline;
    this.mode = mode;
    this.costs = costs;
    this.baselineCosts = baselineCosts;
    this.attribution = attribution;
    this.isApplicationOnly = attribution.isApplicationOnly;
    this.leadsToCallers = mode === "inverted" || mode === "callers";
    /** The index of each frame among the children that are being built. Other entries are stale. */
    this.childIndexes = new Uint32Array(data.frames.length);
    /** The same for each tree node among the members of its child. */
    this.memberIndexes = new Uint32Array(this.leadsToCallers ? data.tree.nodeCount : 0);
    this.root = new GraphNode(rootFrame, null, false);
    for (const node of listOutermostNodes(data.tree, rootFrame)) {
      this.addMember(this.root, node, weights.total[node], baseline?.total[node] ?? 0);
    }
  }

  /**
   * Returns the children that have a weight, the heaviest first.
   * @param {GraphNode} node
   */
  getChildren(node) {
    if (!node.children) {
      node.children = [];
      if (!this.leadsToCallers) this.addCallees(node);
      else if (node.frame === ROOT_FRAME) this.addLeaves(node);
      else this.addCallers(node);
      node.children = node.children.filter((child) => child.weight > 0).sort((a, b) => b.weight - a.weight || a.frame - b.frame);
    }
    return node.children;
  }

  /**
   * Follows `path` from the root as far as its frames exist.
   * @param {string} path
   */
  findNode(path) {
    let node = this.root;
    for (const part of path ? path.split(".") : []) {
      const frame = Number.parseInt(part, 36);
      const child = this.getChildren(node).find((candidate) => candidate.frame === frame);
      if (!child) break;
      node = child;
    }
    return node;
  }

  /** @param {GraphNode} parent */
  addCallees(parent) {
    const { frames, callers, ends, flags } = this.tree;
    const { total, folded } = this.weights;
    const { baseline } = this;
    for (const member of parent.members) {
      for (let node = member + 1; node < ends[member]; ) {
        const baselineTotal = baseline ? baseline.total[node] : 0;
        let next = ends[node];
        if (total[node] + baselineTotal === 0) {
          node = next;
          continue;
        }
        if (!this.isApplicationOnly || flags[node] & UNFOLDED_FLAGS) {
          if (!parent.isFolded) this.addMember(this.getChild(parent, frames[node], false), node, total[node], baselineTotal);
        } else {
          const baselineFolded = baseline ? baseline.folded[node] : 0;
          if (callers[node] === member && parent.frame !== ROOT_FRAME) {
            this.addMember(this.getChild(parent, frames[node], true), node, folded[node], baselineFolded);
          }
          if (!parent.isFolded && (total[node] > folded[node] || baselineTotal > baselineFolded)) next = node + 1;
        }
        node = next;
      }
    }
    if (this.isApplicationOnly && parent.frame === ROOT_FRAME) {
      this.addMember(this.getChild(parent, FOLDED_ROOT_FRAME, true), 0, folded[0], baseline?.folded[0] ?? 0);
    }
  }

  /**
   * Adds a child for each function with a self weight. `getMembers` finds the members of those in use.
   * @param {GraphNode} root
   */
  addLeaves(root) {
    const { self } = this.costs;
    for (let frame = this.isApplicationOnly ? 0 : 1; frame < self.length; frame++) {
      if (self[frame] === 0) continue;
      const child = this.getChild(root, frame || FOLDED_ROOT_FRAME, frame === ROOT_FRAME);
      child.weight = self[frame];
      child.baselineWeight = this.baselineCosts?.self[frame] ?? 0;
    }
  }

  /** @param {GraphNode} target */
  getMembers(target) {
    if (target.members.length > 0 || this.mode !== "inverted") return target.members;
    const { firstNodes, nextNodes } = this.attribution;
    [target.weight, target.baselineWeight] = [0, 0];
    for (let node = firstNodes[target.isFolded ? ROOT_FRAME : target.frame]; node > 0; node = nextNodes[node]) {
      const weight = this.weights.self[node];
      const baselineWeight = this.baseline?.self[node] ?? 0;
      if (weight + baselineWeight === 0) continue;
      this.addMember(target, target.isFolded ? node : findResponsibleNode(this.tree, node, this.isApplicationOnly), weight, baselineWeight);
    }
    return target.members;
  }

  /** @param {GraphNode} parent */
  addCallers(parent) {
    const { tree } = this;
    const members = this.getMembers(parent);
    const { memberWeights, isFolded } = parent;
    const callers = this.isApplicationOnly && !isFolded ? tree.applicationCallers : tree.callers;
    for (let index = 0; index < members.length; index++) {
      const node = parent.frame === FOLDED_ROOT_FRAME ? findResponsibleNode(tree, members[index], false) : callers[members[index]];
      if (node > 0) this.addMember(this.getChild(parent, tree.frames[node], isFolded), node, memberWeights[2 * index], memberWeights[2 * index + 1]);
    }
  }

  /** @param {GraphNode} parent @param {number} frame @param {boolean} isFolded */
  getChild(parent, frame, isFolded) {
    const children = /** @type {GraphNode[]} */ (parent.children);
    const index = this.childIndexes[frame];
    if (index < children.length && children[index].frame === frame) return children[index];
    const child = new GraphNode(frame, parent, isFolded);
    this.childIndexes[frame] = children.push(child) - 1;
    return child;
  }

  /** @param {GraphNode} target @param {number} node @param {number} weight @param {number} baselineWeight */
  addMember(target, node, weight, baselineWeight) {
    const { members, memberWeights } = target;
    target.weight += weight;
    target.baselineWeight += baselineWeight;
    if (!this.leadsToCallers) {
      members.push(node);
      return;
    }
    const index = this.memberIndexes[node];
    if (index < members.length && members[index] === node) {
      memberWeights[2 * index] += weight;
      memberWeights[2 * index + 1] += baselineWeight;
    } else {
      this.memberIndexes[node] = members.push(node) - 1;
      memberWeights.push(weight, baselineWeight);
    }
  }
}
