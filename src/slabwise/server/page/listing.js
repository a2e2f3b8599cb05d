// A card for each thing that is served.

import { base, element, get, note, query } from "./parts.js";

export const isPicture = ({ kind }) => kind === "image" || kind === "labels";

const ACTIONS = {
  image: "Open in Neuroglancer",
  labels: "Open in Neuroglancer",
  table: "Open the table",
  genotypes: "Browse the genotypes",
};

function copyable(label, text, item) {
  const name = `${label} of ${item.name}`;
  const field = element("input", { readonly: true, value: text, "aria-label": name });
  const copy = async () => {
    field.select();
    // The clipboard is closed to a page that is neither on loopback nor encrypted.
    const isDone = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    button.textContent = isDone ? "Copied" : "Ctrl-C";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  const button = element("button", { onclick: copy, "aria-label": `Copy the ${name}` }, "Copy");
  return [element("dt", {}, label), element("dd", { class: "copy" }, field, button)];
}

function thumbnail(item) {
  const place = element("div", { class: "thumbnail" }, note("Loading…"));
  const load = async () => {
    const source = URL.createObjectURL(await (await get(`api/thumbnails/${item.slug}`)).blob());
    place.replaceChildren(element("img", { src: source, alt: `A plane of ${item.name}` }));
  };
  // Of a long list, only what comes into view is computed.
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    load().catch(() => place.replaceChildren(note("No picture")));
  });
  observer.observe(place);
  return place;
}

function card(item) {
  const url = base + item.path;
  const facts = element(
    "dl",
    {},
    item.facts.flatMap(([label, text]) => [element("dt", {}, label), element("dd", {}, text)]),
    copyable("URL", url, item),
    item.zarr2_path && copyable("Zarr 2", base + item.zarr2_path, item),
    copyable("Python", item.python.replace("{}", url), item),
  );
  const title = item.title ? `${item.name}: ${item.title}` : item.name;
  const heading = element("h2", {}, title, " ", element("span", { class: "kind" }, item.kind));
  const action = ACTIONS[item.kind];
  const link = action && element("a", { class: "button", href: query({ show: item.slug }) }, action);
  const body = element("div", { class: "about" }, element("div", { class: "top" }, heading, link), facts);
  return element("article", {}, isPicture(item) && thumbnail(item), body);
}

export function showListing(main, items) {
  if (items.filter(({ kind }) => kind === "image").length > 1) {
    const all = element("a", { class: "button", href: "?all" }, "Open all images together");
    document.getElementById("actions").append(all);
  }
  main.append(element("div", { class: "cards" }, items.map(card)));
}
