// @ts-check
// Finds the frames whose names match a regular expression, their weight, and their places in a graph.

import { FOLDED_ROOT_FRAME } from "./payload.js";
import { UNFOLDED_FLAGS } from "./tree.js";

/** @import { Graph, GraphNode } from "./graph.js" */
/** @import { Frame } from "./payload.js" */
/** @import { Tree } from "./tree.js" */
/** @import { Weights } from "./weights.js" */

export const MAX_MATCH_COUNT = 200;

/**
 * Returns a case-insensitive test. Text that is not a valid expression is matched literally.
 * @param {string} text @returns {(name: string) => boolean}
 */
export function compileSearch(text) {
  const lowercaseText = text.toLowerCase();
  /** @param {string} name */
  const containsText = (name) => name.toLowerCase().includes(lowercaseText);
  try {
    const pattern = new RegExp(text, "i");
    return (name) => pattern.test(name);
  } catch {
    return containsText;
  }
}

/**
 * Returns 1 for each frame that matches `text`, or that has exactly that name.
 * @param {Frame[]} frames @param {string} text
 */
export function matchFrames(frames, text) {
  const isMatch = compileSearch(text);
  const mask = new Uint8Array(frames.length);
  for (let frame = FOLDED_ROOT_FRAME + 1; frame < frames.length; frame++) mask[frame] = Number(frames[frame].name === text || isMatch(frames[frame].name));
  return mask;
}

/**
 * Returns the weight of the stacks that contain a match.
 * @param {Tree} tree @param {Weights} weights @param {Uint8Array} frameMask @param {boolean} isApplicationOnly
 */
export function sumMatches({ nodeCount, frames, ends, flags }, { total }, frameMask, isApplicationOnly) {
  let sum = 0;
  for (let node = 1; node < nodeCount; ) {
    const isMatch = frameMask[frames[node]] && (!isApplicationOnly || flags[node] & UNFOLDED_FLAGS);
    if (isMatch) sum += total[node];
    node = isMatch || total[node] === 0 ? ends[node] : node + 1;
  }
  return sum;
}

/**
 * Returns the heaviest matching nodes of `graph` that are not inside another match.
 * @param {Graph} graph @param {Uint8Array} frameMask
 */
export function listMatches(graph, frameMask, maxCount = MAX_MATCH_COUNT) {
  const reachesMatch = markPathsToMatches(graph, frameMask);
  const matches = [];
  // The queue is sorted by ascending weight, so that matches are found in descending order.
  const queue = [graph.root];
  for (let node = queue.pop(); node && matches.length < maxCount; node = queue.pop()) {
    if (node.parent && frameMask[node.frame]) {
      matches.push(node);
      continue;
    }
    for (const child of graph.getChildren(node)) {
      if (graph.getMembers(child).some((member) => reachesMatch[member])) insertByWeight(queue, child);
    }
  }
  return matches;
}

/**
 * Returns 1 for each tree node that is a match, or leads to one in the direction of `graph`.
 * @param {Graph} graph @param {Uint8Array} frameMask
 */
function markPathsToMatches({ tree, leadsToCallers }, frameMask) {
  const { nodeCount, frames, callers } = tree;
  const mask = new Uint8Array(nodeCount);
  if (leadsToCallers) {
    for (let node = 1; node < nodeCount; node++) mask[node] = frameMask[frames[node]] | mask[callers[node]];
  } else {
    for (let node = nodeCount - 1; node > 0; node--) {
      mask[node] |= frameMask[frames[node]];
      mask[callers[node]] |= mask[node];
    }
  }
  return mask;
}

/** @param {GraphNode[]} queue @param {GraphNode} node */
function insertByWeight(queue, node) {
  let [low, high] = [0, queue.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (queue[middle].weight < node.weight) low = middle + 1;
    else high = middle;
  }
  queue.splice(low, 0, node);
}
