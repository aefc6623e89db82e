// @ts-check
// Creates a join token, and shows the command that enrolls a host with it.

import { get, isFullAdmin, post, repeat } from "./api.js";
import { fill, h } from "./dom.js";
import { ask, badge, button, field, input, notice, showDialog } from "./parts.js";
import { renderSecret, renderShownOnceNotice } from "./secret.js";
import { count, sentence } from "./words.js";

/** @typedef {{ name: string, token: string, expires_at: string | null }} IssuedToken */

const LOOPBACK_URL = /^https:\/\/(127\.|\[::1\]|localhost[:/])/;
const POLL_INTERVAL_MS = 1000;

/**
 * Returns false if the token may not create join tokens.
 * @param {() => void} [onCreated] Called after the join token is created.
 */
export function renderAddHostButton(onCreated, kind = "plain") {
  return isFullAdmin() && button("Add a host", () => askForJoinToken(onCreated), kind);
}

/** @param {() => void} [onCreated] */
function askForJoinToken(onCreated) {
  const defaultName = `join-${crypto.randomUUID().slice(0, 6)}`;
  /** @type {number | undefined} */
  let maxUses;
  ask({
    title: "Add a host",
    body: [
      h("p.quiet", "This creates a join token, and shows the command to run on the host."),
      field("Labels", input("labels", null, { placeholder: "role=web, zone=a" }), "They override the labels in worker.toml."),
      h("div.fields",
        field("Number of hosts", input("uses", "1", { type: "number", min: 1, placeholder: "Unlimited" })),
        field("Expires in", input("expires_in", null, { placeholder: "24h" })),
        field("Token name", input("name", defaultName, { required: true })),
        field("Remove hosts offline for", input("forget_after", null, { placeholder: "Never" }))),
    ],
    confirm: "Create join token",
    send: (/** @type {Record<string, string>} */ values, /** @type {string} */ key) => {
      maxUses = values.uses ? Number(values.uses) : undefined;
      return post("/join-tokens", { ...values, uses: maxUses, labels: parseLabels(values.labels) }, key);
    },
    onSuccess: (/** @type {IssuedToken} */ issuedToken) => {
      showJoinCommand(issuedToken, maxUses);
      onCreated?.();
    },
  });
}

/** Parses `NAME=VALUE` pairs that are separated by commas. The controller validates both parts. */
function parseLabels(text = "") {
  const pairs = text.split(",").map((pair) => pair.trim()).filter(Boolean);
  return Object.fromEntries(pairs.map((pair) => {
    const index = pair.indexOf("=");
    if (index < 0) throw new Error(`the label \`${pair}\` has no value; use NAME=VALUE`);
    return [pair.slice(0, index).trim(), pair.slice(index + 1).trim()];
  }));
}

/**
 * @param {IssuedToken} issuedToken
 * @param {number | undefined} maxUses
 */
function showJoinCommand({ name, token, expires_at }, maxUses) {
  const controllerUrl = decodeControllerUrl(token);
  const status = h("div", { role: "status" });
  const signal = showDialog("Run this on the new host", [
    renderShownOnceNotice(expires_at),
    renderSecret("Linux", `FLEETCAP_JOIN_TOKEN=${token} fleetcap worker`),
    renderSecret("PowerShell", `$env:FLEETCAP_JOIN_TOKEN = "${token}"; fleetcap worker`),
    LOOPBACK_URL.test(controllerUrl) && notice("plain", sentence(
      `the controller's URL, \`${controllerUrl}\`, is a loopback address. To enroll remote hosts, set \`listen\` or \`public_url\`.`)),
    status,
  ]);
  // Only a token with a limit counts its uses.
  if (maxUses === undefined) return;
  fill(status, badge("running", "Waiting for the host"));
  repeat(signal, POLL_INTERVAL_MS, async () => {
    /** @type {{ name: string, uses_left: number }[]} */
    const joinTokens = await get("/join-tokens", {}, signal);
    const usesLeft = joinTokens.find((joinToken) => joinToken.name === name)?.uses_left;
    if (usesLeft === undefined) fill(status, badge("failed", "The join token was revoked"));
    else if (usesLeft < maxUses) fill(status, badge("online", `${count(maxUses - usesLeft, "host")} enrolled`));
    return Boolean(usesLeft);
  });
}

/**
 * A join token is a prefix, a dot, and JSON in base64url.
 * @param {string} joinToken
 * @returns {string}
 */
function decodeControllerUrl(joinToken) {
  const base64 = joinToken.slice(joinToken.indexOf(".") + 1).replaceAll("-", "+").replaceAll("_", "/");
  return JSON.parse(atob(base64)).url;
}
