// Builds and updates elements. Text only ever becomes text nodes: the policy forbids parsing HTML.

/** The start of a URL hash that holds the secret of a sign-in link. Any other hash is a report's view state. */
export const SIGN_IN_PREFIX = "#link=";

const HANDLERS = ["onclick", "onsubmit", "onchange"];
const REORDERS_TEXT = /[\u202a-\u202e\u2066-\u2069]/g;

/** `h("a.button.primary", { href }, "Open")`. A child or attribute that is false or null is left out. */
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(key)) element[key] = value;
    else if (isGiven(value)) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...nodes(rest));
  return element;
}

const isGiven = (value) => value !== false && value !== null && value !== undefined;

function nodes(children) {
  const text = (child) => new Text(String(child).replace(REORDERS_TEXT, "\ufffd"));
  return children.flat(Infinity).filter(isGiven).map((child) => (child instanceof Node ? child : text(child)));
}

export function fill(parent, ...children) {
  parent.replaceChildren(...nodes(children));
}

/** As `fill`, but it keeps the elements that stay, and so the focus, a selection and a click under way. */
export function update(parent, ...children) {
  const [old, fresh] = [[...parent.childNodes], nodes(children)];
  old.slice(fresh.length).forEach((node) => node.remove());
  fresh.forEach((node, index) => (old[index] ? patch(old[index], node) : parent.append(node)));
}

function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const handler of HANDLERS) old[handler] = fresh[handler];
  update(old, ...fresh.childNodes);
}

/** A path with a query, without the values that are empty. */
export function url(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => isGiven(value) && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** Shows another page of the console. */
export function go(address) {
  if (address !== location.pathname + location.search) history.pushState(null, "", address);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** Like `go`, but replaces the current history entry. */
export function redirect(address) {
  history.replaceState(null, "", address);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** A form's values that are not blank. */
export function valuesOf(form) {
  const values = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  return Object.fromEntries(values.filter(([, value]) => value));
}
