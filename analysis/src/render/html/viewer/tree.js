// @ts-check
// The tree of all stacks, as typed arrays that are indexed by node.
//
// Invariant: nodes are in pre-order and the root is 0, so a node's subtree is the range up to its end.

/** @import { Frame } from "./payload.js" */

/**
 * @typedef {object} Tree
 * @property {number} nodeCount
 * @property {Uint32Array} frames
 * @property {Uint32Array} callers
 * @property {Uint32Array} ends The first node after the subtree.
 * @property {Uint32Array} applicationCallers The nearest application frame above, or the root.
 * @property {Uint32Array} outermostFrames The frame, or the root's if a caller has it too, so that sums count a recursive function once.
 * @property {Uint8Array} flags
 */

export const APPLICATION_FLAG = 1;
export const TYPE_FLAG = 2;
/** The nodes that stay visible when only application code is shown. */
export const UNFOLDED_FLAGS = APPLICATION_FLAG | TYPE_FLAG;

/**
 * @param {Uint32Array} ascents The number of levels from the previous node up to each node's caller.
 * @param {Uint32Array} nodeFrames
 * @param {Frame[]} frames
 * @returns {Tree}
 */
export function buildTree(ascents, nodeFrames, frames) {
  const nodeCount = nodeFrames.length;
  const callers = new Uint32Array(nodeCount);
  const ends = new Uint32Array(nodeCount).fill(nodeCount);
  const applicationCallers = new Uint32Array(nodeCount);
  const outermostFrames = new Uint32Array(nodeCount);
  const flags = new Uint8Array(nodeCount);
  const frameFlags = Uint8Array.from(frames, ({ category }) => (category === "application" ? APPLICATION_FLAG : category === "type" ? TYPE_FLAG : 0));
  const openCounts = new Uint32Array(frames.length);
  for (let node = 1; node < nodeCount; node++) {
    let caller = node - 1;
    for (let level = ascents[node]; level > 0; level--) {
      ends[caller] = node;
      openCounts[nodeFrames[caller]]--;
      caller = callers[caller];
    }
    const frame = nodeFrames[node];
    callers[node] = caller;
    applicationCallers[node] = flags[caller] & APPLICATION_FLAG ? caller : applicationCallers[caller];
    flags[node] = frameFlags[frame];
    if (openCounts[frame]++ === 0) outermostFrames[node] = frame;
  }
  return { nodeCount, frames: nodeFrames, callers, ends, applicationCallers, outermostFrames, flags };
}

/**
 * Returns the node whose function is charged with the self weight of `node`, or the root if none is.
 * @param {Tree} tree @param {number} node @param {boolean} isApplicationOnly
 */
export function findResponsibleNode(tree, node, isApplicationOnly) {
  if (isApplicationOnly) return tree.flags[node] & APPLICATION_FLAG ? node : tree.applicationCallers[node];
  return tree.flags[node] & TYPE_FLAG ? tree.callers[node] : node;
}

/**
 * @typedef {object} Attribution The frame that is charged with each node's self weight.
 * @property {boolean} isApplicationOnly
 * @property {Uint32Array} frames Indexed by node.
 * @property {Uint32Array} firstNodes Indexed by frame. With `nextNodes`, it lists the frame's nodes, up to 0.
 * @property {Uint32Array} nextNodes
 */

/** @param {Tree} tree @param {number} frameCount @param {boolean} isApplicationOnly @returns {Attribution} */
export function attributeNodes(tree, frameCount, isApplicationOnly) {
  const frames = new Uint32Array(tree.nodeCount);
  const firstNodes = new Uint32Array(frameCount);
  const nextNodes = new Uint32Array(tree.nodeCount);
  for (let node = tree.nodeCount - 1; node > 0; node--) {
    const frame = tree.frames[findResponsibleNode(tree, node, isApplicationOnly)];
    frames[node] = frame;
    nextNodes[node] = firstNodes[frame];
    firstNodes[frame] = node;
  }
  return { isApplicationOnly, frames, firstNodes, nextNodes };
}

/**
 * Returns the nodes of `frame` that are not inside another one.
 * @param {Tree} tree @param {number} frame
 */
export function listOutermostNodes(tree, frame) {
  const nodes = [];
  for (let node = tree.frames.indexOf(frame); node >= 0; node = tree.frames.indexOf(frame, tree.ends[node])) nodes.push(node);
  return nodes;
}
