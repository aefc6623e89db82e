// @ts-check
// The sandboxed frame of a report's viewer. The console's URL hash mirrors the viewer's state.
//
// Invariant: a message from the frame changes only the hash, and never reloads the frame.

import { h, SIGN_IN_PREFIX } from "./dom.js";

/** Browsers limit the rate of `replaceState`: Safari allows 100 calls in 30 s. */
const HASH_UPDATE_INTERVAL_MS = 350;

/**
 * @param {string} reportUrl
 * @param {AbortSignal} signal
 */
export function renderReportFrame(reportUrl, signal) {
  const frame = /** @type {HTMLIFrameElement} */ (
    h("iframe", { title: "Report", sandbox: "allow-scripts", src: reportUrl + location.hash }));
  /** @type {string | null} */
  let pendingHash = null;
  const writeHash = () => {
    if (!signal.aborted) history.replaceState(null, "", location.pathname + location.search + pendingHash);
    pendingHash = null;
  };
  const handleMessage = (/** @type {MessageEvent} */ { source, data }) => {
    if (source !== frame.contentWindow || data?.type !== "fleetcap-view" || typeof data.state !== "string") return;
    const hash = data.state && `#${data.state}`;
    if (hash.startsWith(SIGN_IN_PREFIX)) return;
    if (pendingHash === null) setTimeout(writeHash, HASH_UPDATE_INTERVAL_MS);
    pendingHash = hash;
  };
  addEventListener("message", handleMessage, { signal });
  return frame;
}
