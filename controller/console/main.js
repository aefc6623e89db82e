// The frame of the console: the session, the bar, and which page an address shows.
//
// A page is an async function of `{ query, signal }` and the parts of its path. It returns its
// content, and ends whatever it keeps doing when `signal` aborts.

import { get, isFullAdmin, request, session, unless } from "./api.js";
import { fill, go, h, SIGN_IN_PREFIX } from "./dom.js";
import { alertPage, alertsPage } from "./pages/alerts.js";
import { appsPage } from "./pages/apps.js";
import { auditPage } from "./pages/audit.js";
import { capturePage } from "./pages/capture.js";
import { renderDoctorPage } from "./pages/doctor.js";
import { fleetPage } from "./pages/fleet.js";
import { hostPage } from "./pages/host.js";
import { jobPage } from "./pages/job.js";
import { jobsPage, tracesPage } from "./pages/jobs.js";
import { renderRecordersPage } from "./pages/recorders.js";
import { signInPage } from "./pages/sign-in.js";
import { renderTokensPage } from "./pages/tokens.js";
import { button, captureLink, card, empty, link, notice, quiet, toast } from "./parts.js";
import { sentence } from "./words.js";

const ROUTES = [
  [/^\/$/, fleetPage, "/"],
  [/^\/hosts\/([^/]+)$/, hostPage, "/"],
  [/^\/apps$/, appsPage, "/apps"],
  [/^\/capture$/, capturePage],
  [/^\/jobs$/, jobsPage, "/jobs"],
  [/^\/jobs\/(\w+)(?:\/(report|captures|files|logs))?$/, jobPage, "/jobs"],
  [/^\/traces$/, tracesPage, "/traces"],
  [/^\/alerts$/, alertsPage, "/alerts"],
  [/^\/alerts\/(\w+)$/, alertPage, "/alerts"],
  [/^\/audit$/, auditPage, "/audit"],
  [/^\/recorders$/, renderRecordersPage, "/recorders"],
  [/^\/tokens$/, renderTokensPage, "/tokens"],
  [/^\/doctor$/, renderDoctorPage, "/doctor"],
];
const SECTIONS = { "/": "Fleet", "/apps": "Apps", "/jobs": "Jobs", "/traces": "Artifacts", "/recorders": "Recorders", "/alerts": "Alerts", "/doctor": "Doctor", "/tokens": "Tokens", "/audit": "Audit" };
const ADMIN_SECTIONS = ["/tokens", "/audit"];

const [bar, page] = ["bar", "page"].map((id) => document.getElementById(id));
const stale = h("div.stale");
let shown = new AbortController();
let shownPath = null;

async function show(whySignedOut) {
  shown.abort();
  const { signal } = (shown = new AbortController());
  const [pattern, render, section] = ROUTES.find(([pattern]) => pattern.test(location.pathname)) ?? [];
  const query = Object.fromEntries(new URLSearchParams(location.search));
  document.querySelector("dialog[open]")?.close();
  fill(stale);
  drawBar(section);
  page.ariaBusy = "true";
  let content;
  try {
    if (!session.token) content = await signInPage(whySignedOut, () => show());
    else if (!render) content = card(null, empty("Page not found", link("/", "Go to the fleet")));
    else content = await render({ query, signal }, ...location.pathname.match(pattern).slice(1).map((part) => part && decodeURIComponent(part)));
  } catch (error) {
    const title = { 403: "Permission denied", 404: "Not found" }[error.status] ?? "This page could not be loaded";
    content = card(null, empty(title, sentence(error.message)), h("div.actions.centred", button("Retry", () => show())));
  }
  if (signal.aborted) return;
  const focused = document.activeElement.name;
  fill(page, content);
  page.ariaBusy = null;
  document.title = [page.querySelector("h1")?.firstChild.textContent, "fleetcap"].filter(Boolean).join(" · ");
  const stays = shownPath === location.pathname;
  const control = [...page.querySelectorAll("[name]")].find((control) => stays && control.name === focused);
  (control ?? page.querySelector("[autofocus]") ?? page).focus({ preventScroll: true });
  if (!control) scrollTo(0, 0);
  shownPath = location.pathname;
}

function drawBar(current) {
  bar.hidden = !session.token;
  if (bar.hidden) return;
  const sections = Object.entries(SECTIONS).filter(([path]) => !ADMIN_SECTIONS.includes(path) || isFullAdmin());
  const { name, role, on } = session.token;
  const signOut = () => request("DELETE", "/session").then(() => signedOut(), (error) => toast(error.message, "bad"));
  const menu = h("div.menu", { id: "account", popover: true },
    h("p", h("strong", name), h("br"), quiet(role, on && `, scope ${on}`)),
    button("Toggle theme", switchTheme),
    button("Sign out", signOut));
  fill(bar,
    h("div.inner",
      h("a.brand", { href: "/" }, h("img", { src: "/console/icon.svg", alt: "" }), "fleetcap"),
      h("nav", { "aria-label": "Sections" }, sections.map(([href, text]) => h("a", { href, "aria-current": href === current && "page" }, text))),
      captureLink({}, "New capture", "primary"),
      h("button.avatar", { popovertarget: "account", "aria-label": `Signed in as ${name}` }, name.charAt(0)),
      menu),
    stale);
}

function switchTheme() {
  const isDark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  document.documentElement.style.colorScheme = localStorage.theme = isDark ? "light" : "dark";
}

function signedOut(why) {
  session.token = null;
  show(why);
}

const hasSignInLink = () => location.hash.startsWith(SIGN_IN_PREFIX);

async function start() {
  const secret = hasSignInLink() && location.hash.slice(SIGN_IN_PREFIX.length);
  if (hasSignInLink()) history.replaceState(null, "", location.pathname + location.search);
  let why = location.hash.startsWith("#error=") ? new URLSearchParams(location.hash.slice(1)).get("error") : undefined;
  if (why) history.replaceState(null, "", location.pathname + location.search);
  // Anyone can put text in a link, so it is shown only if this tab started the sign-in.
  if (why && !sessionStorage.isSigningIn) why = "single sign-on failed; sign in again";
  delete sessionStorage.isSigningIn;
  const refused = (error) => void (why = error.message);
  if (secret) session.token = await request("POST", "/session", { body: { link: secret } }).catch(refused);
  session.token ??= await get("/whoami").catch(unless(401)).catch(refused);
  show(why);
}

document.addEventListener("click", (event) => {
  const anchor = event.target.closest("a[href^='/']:not([download], [target])");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(anchor.getAttribute("href"));
});
document.addEventListener("keydown", (event) => {
  const search = page.querySelector("[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  search.select();
});
addEventListener("popstate", () => (hasSignInLink() ? start() : show()));
addEventListener("signedout", ({ detail }) => signedOut(detail));
addEventListener("stale", ({ detail }) => fill(stale, detail && notice("bad", h("strong", "This page is out of date. "), sentence(detail), ". Retrying…")));
document.documentElement.style.colorScheme = localStorage.theme ?? "";
start();
