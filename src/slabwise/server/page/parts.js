// What every view is made of. Text from the server only ever becomes a text node or an attribute.

export const base = new URL("./", location.href).href;

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export const number = (value) => value.toLocaleString("en");

/** A query without its empty parts. */
export function query(values) {
  return `?${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`;
}

/** The answer to a request. It asks again while a long computation holds the answer up. */
export async function get(path, signal) {
  for (;;) {
    const response = await fetch(base + path, { signal }).catch((error) => {
      throw signal?.aborted ? error : new Error("The server does not answer. Has it been stopped?");
    });
    if (response.ok) return response;
    if (response.status !== 503) throw new Error(await response.text());
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

export const getJson = async (path, signal) => (await get(path, signal)).json();
export const note = (text) => element("p", { class: "state" }, text);
export const problem = (text) => element("p", { class: "state error", role: "alert" }, text);

/**
 * Fills `place` with what `render(state, go, signal)` gives, where the URL holds the state.
 * `go(changes)` makes a step in the browser's history. A newer step cancels an older one's request.
 */
export function followUrl(place, render) {
  let controller;
  const state = () => Object.fromEntries(new URLSearchParams(location.search));
  const go = (changes) => {
    history.pushState(null, "", query({ ...state(), ...changes }));
    draw();
  };
  async function draw() {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    const focused = place.contains(document.activeElement) && document.activeElement.id;
    place.setAttribute("aria-busy", "true");
    const content = await render(state(), go, signal).catch((error) => problem(error.message));
    if (signal.aborted) return;
    place.replaceChildren(...[content].flat());
    place.removeAttribute("aria-busy");
    if (focused) document.getElementById(focused)?.focus();
  }
  place.append(note("Loading…"));
  addEventListener("popstate", draw);
  draw();
  return go;
}

/** Buttons that step through `total` things, `count` at a time, from the one at `start`. */
export function pager(noun, start, count, total, goTo) {
  const last = Math.max(Math.floor((total - 1) / count) * count, 0);
  const button = (label, text, target, isOff) =>
    element(
      "button",
      {
        id: `${label}-${noun}`,
        "aria-label": `${label} ${noun}`,
        title: `${label} ${noun}`,
        // Unlike a disabled button, this one keeps the keyboard's focus.
        "aria-disabled": String(isOff),
        onclick: () => isOff || goTo(target),
      },
      text,
    );
  const range = `${number(start + 1)} to ${number(Math.min(start + count, total))}`;
  return element(
    "div",
    { class: "pager" },
    button("First", "«", 0, start === 0),
    button("Previous", "‹", Math.min(Math.max(start - count, 0), last), start === 0),
    element("span", {}, `${start < total ? range : "None"} of ${number(total)} ${noun}`),
    button("Next", "›", start + count, start + count >= total),
    button("Last", "»", last, start + count >= total),
  );
}

export function scrollingTable(label, headings, rows) {
  const head = element("thead", {}, element("tr", {}, headings));
  const table = element("table", {}, head, element("tbody", {}, rows));
  return element("div", { class: "scroll", role: "region", "aria-label": label, tabindex: 0 }, table);
}
