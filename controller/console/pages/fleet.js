import { renderAddHostButton } from "../add-host.js";
import { get, isFullAdmin, repeat } from "../api.js";
import { apmBadge, apmTable } from "../apm.js";
import { renderDiagnoseButton } from "../diagnose.js";
import { h, update, url } from "../dom.js";
import { badge, captureLink, card, empty, filters, heading, hostLink, labelChips, notice, pager, quiet, searchBox, select, table } from "../parts.js";
import { count, number, sentence, when } from "../words.js";

const PAGE = 50;
const KINDS = [["", "All hosts"], ["online", "Online"], ["offline", "Offline"], ["apm_off", "APM off"], ["apm_unknown", "APM unknown"]];

/** One word is a part of a name, as people expect of a search box. */
export const selectorOf = (text) => (text && text !== "all" && /^[^=!(),\s]+$/.test(text) ? `name=*${text}*` : text);
export const hostSearch = (query) => searchBox("on", query.on, "Name or selector, such as role=web");

export function hostBadges(host) {
  return h("span.chips", badge(host.online ? "online" : "offline"), host.draining && badge("draining"), host.conflict && badge("conflict"));
}

export const noHosts = () => [
  empty("No host has enrolled", isFullAdmin() ? "A server enrolls by running one command." : "An admin can add hosts."),
  h("div.actions.centred", renderAddHostButton()),
];

export async function fleetPage({ query, signal }) {
  const on = selectorOf(query.on);
  const [top, hosts] = [h("div.stack"), h("div")];
  const load = async () => {
    try {
      const fleet = await get("/fleet", { on, only: query.only, after: query.after, limit: PAGE }, signal);
      update(top, tiles(fleet, query), apmPanel(fleet));
      update(hosts, hostTable(fleet, query));
    } catch (error) {
      if (error.status !== 400 && error.status !== 403) throw error;
      update(top);
      update(hosts, empty("No host matches", sentence(error.message)));
    }
  };
  await load();
  repeat(signal, 3000, load);
  return [
    heading("Fleet", on && ["Hosts that match ", h("code", on)],
      on ? captureLink({ on }, "Capture on these hosts", "plain") : renderAddHostButton(),
      renderDiagnoseButton({ on: on ?? "all" }, on ? "Diagnose these hosts" : "Diagnose all hosts", "plain")),
    top,
    card(null, filters(hostSearch(query), select("only", query.only, KINDS, { "aria-label": "Host filter" })), hosts),
  ];
}

function tiles(fleet, query) {
  const tile = (only, title, figure, tone, detail) =>
    h(`a.tile.${figure ? tone : "plain"}`, { href: url("/", { on: query.on, only: only !== query.only && only }), "aria-current": only === query.only && "true" },
      h("span", title), h("strong", number(figure)), h("small", detail));
  return h("div.tiles",
    tile("online", "Online", fleet.online, "plain", `of ${count(fleet.online + fleet.offline, "host")}`),
    tile("offline", "Offline", fleet.offline, "plain", "unavailable for jobs"),
    tile("apm_off", "APM off", fleet.apm_off, "warn", "not monitored"),
    tile("apm_unknown", "APM unknown", fleet.apm_unknown, "bad", "may be off"));
}

function apmPanel(fleet) {
  const total = Math.max(fleet.apm_off + fleet.apm_unknown, fleet.apm_not_on.length);
  if (!total) return fleet.apm_on > 0 && notice("good", h("strong", "APM is on "), `for every host that has a switch (${number(fleet.apm_on)}).`);
  const title = `APM is ${fleet.apm_unknown ? "off or unknown" : "off"} on ${count(total, "host")}${fleet.apm_overdue ? `, and the restore is overdue on ${number(fleet.apm_overdue)}` : ""}`;
  return h(`section.card.${fleet.apm_overdue ? "bad" : "warn"}`,
    h("h2", title),
    apmTable(fleet.apm_not_on),
    total > fleet.apm_not_on.length && h("p.foot", `Showing the ${fleet.apm_not_on.length} most urgent hosts. Select a count above to list all.`));
}

function hostTable(fleet, query) {
  if (!fleet.online && !fleet.offline) return noHosts();
  if (!fleet.hosts.length) return empty("No hosts found", "Select “All hosts” to clear the filter.");
  const columns = [
    ["Host", (host) => hostLink(host.name)],
    ["State", hostBadges],
    ["APM", (host) => apmBadge(host.apm)],
    ["Labels", (host) => labelChips(host.labels, (on) => url("/", { on }))],
    ["Worker", (host) => host.version && quiet(`${host.version}, ${host.os}`), "optional"],
    ["Last seen", (host) => quiet(host.online ? "now" : host.last_seen ? when(host.last_seen) : "never"), "optional"],
    ["", (host) => host.online && h("div.actions", renderDiagnoseButton({ on: `name=${host.name}` }), captureLink({ on: `name=${host.name}` })), "end"],
  ];
  return [table(columns, fleet.hosts), pager(query, "after", fleet.hosts.length === PAGE && fleet.hosts.at(-1).name)];
}
