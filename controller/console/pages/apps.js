import { get } from "../api.js";
import { renderDiagnoseButton } from "../diagnose.js";
import { fill, h } from "../dom.js";
import { captureLink, card, empty, filters, heading, hostLink, notice, quiet, searchBox, table } from "../parts.js";
import { count, number, sentence, someOf } from "../words.js";
import { hostSearch, noHosts, selectorOf } from "./fleet.js";

const HOSTS_ASKED = 100;
const LONGEST_SELECTOR = 8000;
const MOST_ROWS = 200;
const RUNTIMES = { dotnet: ".NET", java: "Java", python: "Python", go: "Go" };

/** Asks the first hosts that are online, since every host of a large fleet would take seconds. */
export async function sampleApps(on, app, signal) {
  const fleet = await get("/fleet", { on, only: "online", limit: HOSTS_ASKED }, signal);
  const names = fleet.hosts.map((host) => host.name);
  while (new Blob([names.join()]).size > LONGEST_SELECTOR) names.pop();
  return { fleet, answers: names.length ? await get("/apps", { on: `name in (${names})`, app }, signal) : [] };
}

export function appsPage({ query, signal }) {
  const on = selectorOf(query.on);
  const list = h("div", empty("Querying the hosts…"));
  const listed = ({ fleet, answers }) => {
    const silent = answers.filter((answer) => answer.error);
    fill(list,
      fleet.online + fleet.offline ? appTable(answers, on ?? "all") : noHosts(),
      answers.length < fleet.online && h("p.foot", `Queried the first ${answers.length} of ${count(fleet.online, "online host")}. Use a selector to query other hosts.`),
      silent.length > 0 && notice("warn", h("strong", `${someOf(silent.map((answer) => answer.host))}: `), sentence(silent[0].error)));
  };
  sampleApps(on, query.app && `*${query.app}*`, signal).then(listed, (error) => fill(list, empty("Cannot list apps", sentence(error.message))));
  return [
    heading("Apps and pools", "Traceable apps that are running on the hosts."),
    card(null, filters(searchBox("app", query.app, "App, pool or container"), hostSearch(query)), list),
  ];
}

/** The processes of each name. Those with a known runtime come first, since most recipes need one. */
export function byName(answers) {
  const all = answers.flatMap(({ host, apps }) => apps.map((app) => ({ ...app, host })));
  const groups = [...Map.groupBy(all, (app) => app.name).values()];
  return groups.sort(([a], [b]) => !a.runtime - !b.runtime || a.name.localeCompare(b.name));
}

export function appTable(answers, on) {
  const groups = byName(answers);
  if (!groups.length) return empty("No apps found", "No online host has a matching app that its policy allows.");
  const hosts = (group) => {
    const names = [...new Set(group.map((app) => app.host))];
    return h("span.chips", names.slice(0, 4).map(hostLink), names.length > 4 && quiet(`and ${number(names.length - 4)} more`));
  };
  const details = (group) => quiet(someOf(group.flatMap((app) => Object.entries(app.details ?? {}).map((pair) => pair.join(" "))), 3));
  const columns = [
    ["App", ([app]) => h("span.name", app.name)],
    ["Runtime", ([app]) => app.runtime && h("span.chip", RUNTIMES[app.runtime] ?? app.runtime)],
    answers.length > 1 ? ["Hosts", hosts] : ["PID", (group) => someOf(group.map((app) => app.pid || "idle"), 4)],
    ["Details", details, "optional"],
    ["", ([app]) => h("div.actions", renderDiagnoseButton({ on, app: app.name }), captureLink({ on, app: app.name, runtime: app.runtime })), "end"],
  ];
  return [
    table(columns, groups.slice(0, MOST_ROWS)),
    groups.length > MOST_ROWS && h("p.foot", `Showing the first ${MOST_ROWS} of ${number(groups.length)}. Search on the Apps page to find others.`),
  ];
}
