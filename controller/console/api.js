// Calls the same HTTP API as the CLI. The session is a cookie that no script can read.

import { url } from "./dom.js";

export const API = "/api/v1";
const ROLES = ["viewer", "operator", "admin"];

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The token behind the session, once it is known. */
export const session = { token: null };
export const may = (role) => ROLES.indexOf(session.token.role) >= ROLES.indexOf(role);
export const mayRun = (recipe) => may("operator") && (!session.token.recipes.length || session.token.recipes.includes(recipe));
export const isScoped = () => Boolean(session.token.on) || session.token.recipes.length > 0 || session.token.apps.length > 0;
export const isFullAdmin = () => may("admin") && !isScoped();

let clockAhead = 0;
/** By the controller's clock, which deadlines are on. */
export const now = () => Date.now() + clockAhead;

/** Gives the reply's JSON, or null if it has no body. */
export async function request(method, address, { body, key, signal } = {}) {
  const headers = key ? { "Idempotency-Key": key } : {};
  let reply, text;
  try {
    reply = await fetch(address, { method, headers, signal, body: body && JSON.stringify(body) });
    text = await reply.text();
  } catch (error) {
    throw signal?.aborted ? error : new Refusal(0, "the controller is not responding");
  }
  // The header has whole seconds, so a small difference means nothing.
  const ahead = Date.parse(reply.headers.get("Date")) + 500 - Date.now();
  clockAhead = Math.abs(ahead) > 2000 ? ahead : 0;
  const json = reply.headers.get("Content-Type") === "application/json" ? JSON.parse(text) : null;
  if (reply.ok) return json;
  if (reply.status === 401 && session.token) dispatchEvent(new CustomEvent("signedout", { detail: json?.error }));
  if (reply.status === 428) throw new Refusal(428, "the plan has changed, and now affects APM or apps; review it again");
  throw new Refusal(reply.status, json?.error ?? `the controller returned status ${reply.status}`);
}

export const get = (path, query, signal) => request("GET", url(API + path, query), { signal });
export const post = (path, body, key) => request("POST", API + path, { body, key });

/** Gives null in place of a refusal with one of these statuses. */
export const unless = (...statuses) => (error) => {
  if (!statuses.includes(error.status)) throw error;
  return null;
};

export function fileAddress(job, host, name) {
  return `${API}/jobs/${job}/artifacts/${[host, ...name.split("/")].map(encodeURIComponent).join("/")}`;
}

/** Repeats `step` while the page is shown, until it returns false. The bar says when it fails. */
export async function repeat(signal, pauseMs, step) {
  const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
  for (let going = true; going !== false; ) {
    await pause(pauseMs);
    if (signal.aborted) return;
    if (document.hidden) continue;
    let trouble = null;
    try {
      going = await step();
    } catch (error) {
      trouble = error.message;
    }
    if (signal.aborted) return;
    dispatchEvent(new CustomEvent("stale", { detail: trouble }));
    if (trouble) await pause(2000);
  }
}
