// Chooses the view from the URL: the list, Neuroglancer, a table or the genotypes.

import { showGenotypes } from "./genotypes.js";
import { isPicture, showListing } from "./listing.js";
import { getJson, problem } from "./parts.js";
import { watchStatus } from "./status.js";
import { showTable } from "./table.js";
import { showViewer } from "./viewer.js";

const main = document.getElementById("main");
const asked = new URLSearchParams(location.search);

function setHeading(text) {
  document.getElementById("heading").textContent = text;
  document.title = `${text} · slabwise`;
}

async function show() {
  const items = await getJson("api/items");
  const item = items.find(({ slug }) => slug === asked.get("show"));
  main.replaceChildren();
  if (asked.has("all")) {
    setHeading("All images");
    return showViewer(main, "all");
  }
  if (!asked.has("show")) {
    setHeading("What is served");
    return showListing(main, items);
  }
  if (!item) throw new Error(`Nothing is served as “${asked.get("show")}”.`);
  setHeading(item.title ? `${item.name}: ${item.title}` : item.name);
  if (isPicture(item)) return showViewer(main, `of-${item.slug}`);
  if (item.kind === "table") return showTable(main, item);
  if (item.kind === "genotypes") return showGenotypes(main, item);
  return showListing(main, [item]);
}

watchStatus();
show().catch((error) => main.replaceChildren(problem(error.message)));
