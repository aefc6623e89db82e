// @ts-check
// The lists of API tokens and join tokens, where an unscoped admin creates and revokes them.

import { renderAddHostButton } from "../add-host.js";
import { API, get, now, post, request, session } from "../api.js";
import { h, update } from "../dom.js";
import { ask, badge, button, card, empty, field, heading, input, labelChips, notice, quiet, select, showDialog, table, toast } from "../parts.js";
import { renderSecret, renderShownOnceNotice } from "../secret.js";
import { count, sentence, when } from "../words.js";

/** @typedef {{ name: string, role: string, on: string | null, recipes: string[], apps: string[], expires_at: string | null }} Token */
/**
 * @typedef {object} JoinToken
 * @property {string} name
 * @property {number | null} uses_left
 * @property {Record<string, string>} labels
 * @property {string | null} forget_after
 * @property {string | null} expires_at
 */

const ROLES = [
  ["viewer", "Viewer: sees hosts and jobs"],
  ["operator", "Operator: also runs jobs and reads files"],
  ["admin", "Admin: also manages hosts and tokens"],
  ["sender", "Sender: only sends alerts"],
];

/** @param {{ signal: AbortSignal }} context */
export async function renderTokensPage({ signal }) {
  const [tokenList, joinTokenList] = [h("div"), h("div")];
  const loadTokens = async () => {
    const [tokens, joinTokens] = await Promise.all([get("/tokens", {}, signal), get("/join-tokens", {}, signal)]);
    update(tokenList, renderTokenTable(tokens, reload));
    update(joinTokenList, joinTokens.length ? renderJoinTokenTable(joinTokens, reload) : empty("No join tokens"));
  };
  const reload = () => void loadTokens().catch((error) => signal.aborted || toast(error.message, "bad"));
  await loadTokens();
  return [
    heading("Tokens", "Only a hash of each token is stored.", renderAddHostButton(reload), button("New token", () => askForToken(reload))),
    card("API tokens", tokenList),
    card("Join tokens", joinTokenList),
  ];
}

/**
 * @param {Token[]} tokens
 * @param {() => void} reload
 */
function renderTokenTable(tokens, reload) {
  const isCurrent = (/** @type {string} */ name) => name === /** @type {Token | null} */ (session.token)?.name;
  const describeRevocation = (/** @type {string} */ name) => [
    h("p", "Its sessions, streams and downloads end immediately. This cannot be undone."),
    isCurrent(name) && notice("warn", "You are signed in with this token. Create another admin token first."),
  ];
  /** @type {[string, (token: Token) => unknown, string?][]} */
  const columns = [
    ["Name", ({ name }) => h("span.chips", h("span.name", name), isCurrent(name) && h("span.chip", "this session"))],
    ["Role", ({ role }) => role],
    ["Hosts", ({ on }) => (on ? h("code", on) : quiet("all hosts"))],
    ["Recipes", ({ recipes }) => recipes.join(", ") || quiet("all recipes")],
    ["Apps", ({ apps }) => apps.join(", ") || quiet("all apps")],
    ["Expires", ({ expires_at }) => renderExpiry(expires_at), "tight"],
    ["", ({ name }) => renderRevokeButton("tokens", name, describeRevocation(name), reload), "end"],
  ];
  return table(columns, tokens);
}

/**
 * @param {JoinToken[]} joinTokens
 * @param {() => void} reload
 */
function renderJoinTokenTable(joinTokens, reload) {
  const describeRevocation = () => h("p", "It enrolls no more hosts. Enrolled hosts remain. This cannot be undone.");
  /** @type {[string, (joinToken: JoinToken) => unknown, string?][]} */
  const columns = [
    ["Name", ({ name }) => h("span.name", name)],
    ["Uses", ({ uses_left }) => (uses_left === null ? quiet("unlimited uses") : `${count(uses_left, "use")} left`)],
    ["Labels", ({ labels }) => Object.keys(labels).length > 0 && labelChips(labels)],
    ["Offline hosts", ({ forget_after }) => forget_after && `removed after ${forget_after}`],
    ["Expires", ({ expires_at }) => renderExpiry(expires_at), "tight"],
    ["", ({ name }) => renderRevokeButton("join-tokens", name, describeRevocation(), reload), "end"],
  ];
  return table(columns, joinTokens);
}

/** @param {string | null} expiresAt */
function renderExpiry(expiresAt) {
  if (!expiresAt) return quiet("never");
  return Date.parse(expiresAt) <= now() ? badge("failed", "expired") : when(expiresAt, "due");
}

/**
 * @param {"tokens" | "join-tokens"} collection
 * @param {string} name
 * @param {unknown} body The consequences, for the confirmation dialog.
 * @param {() => void} onRevoked
 */
function renderRevokeButton(collection, name, body, onRevoked) {
  const send = () => request("DELETE", `${API}/${collection}/${encodeURIComponent(name)}`);
  const confirmRevocation = () => ask({ title: `Revoke ${name}?`, body, confirm: "Revoke", kind: "danger", send, onSuccess: onRevoked });
  return button("Revoke", confirmRevocation, "small.danger");
}

/** @param {() => void} onCreated */
function askForToken(onCreated) {
  ask({
    title: "New token",
    body: [
      h("div.fields",
        field("Name", input("name", null, { required: true }), "The user or service, for the audit log."),
        field("Expires in", input("expires_in", null, { placeholder: "90d" }))),
      field("Role", select("role", "viewer", ROLES)),
      h("div.fields",
        field("Hosts", input("on", null, { placeholder: "All" }), "A selector, such as role=web."),
        field("Recipes", input("recipes", null, { placeholder: "All" }), "Separate names with commas.")),
      field("Apps", input("apps", null, { placeholder: "All" }), "Names or globs, separated with commas."),
    ],
    confirm: "Create token",
    send: (/** @type {Record<string, string>} */ values, /** @type {string} */ key) =>
      post("/tokens", { ...values, recipes: values.recipes?.split(/[\s,]+/).filter(Boolean), apps: values.apps?.split(",").filter((app) => app.trim()) }, key),
    onSuccess: (/** @type {import("../add-host.js").IssuedToken} */ { name, token, expires_at }) => {
      showDialog(`Created the token ${name}`, [
        renderShownOnceNotice(expires_at),
        renderSecret("Token", token),
        h("p.quiet", sentence("use it on the sign-in page, as `FLEETCAP_TOKEN`, or as `token` in a context.")),
      ]);
      onCreated();
    },
  });
}
