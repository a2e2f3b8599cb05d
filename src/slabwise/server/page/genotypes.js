// The calls of a region and of some samples, as a coloured table. The URL holds the selection.

import { element, followUrl, getJson, note, pager, query, scrollingTable } from "./parts.js";

const VARIANTS = 50;
const SAMPLES = 40;
const KINDS = { ref: "reference", het: "heterozygous", alt: "alternate", missing: "missing" };

function kindOf(call) {
  const alleles = new Set(call.split(/[/|]/));
  if (alleles.has(".")) return "missing";
  if (alleles.size > 1) return "het";
  return alleles.has("0") ? "ref" : "alt";
}

function callsTable(page) {
  const headings = [
    ...page.headings.map((name) => element("th", { scope: "col" }, name)),
    ...page.samples.map((name) => element("th", { scope: "col", class: "sample" }, element("span", {}, name))),
  ];
  const rows = page.variants.map((cells, row) =>
    element(
      "tr",
      {},
      cells.map((cell) => element("th", { scope: "row", title: cell }, cell)),
      page.calls[row].map((call, column) =>
        element("td", { class: `call ${kindOf(call)}`, title: page.samples[column] }, call),
      ),
    ),
  );
  return scrollingTable("Genotypes", headings, rows);
}

export function showGenotypes(main, item) {
  const contigs = element("datalist", { id: "contigs" });
  const plain = { spellcheck: "false", autocomplete: "off" };
  const region = element("input", { ...plain, list: "contigs", placeholder: "All, or chr20:1-2,000,000" });
  const samples = element("input", { ...plain, placeholder: "All, or names and patterns: A1, B*" });
  const onsubmit = (event) => {
    event.preventDefault();
    go({ region: region.value.trim(), samples: samples.value.trim(), start: 0, first_sample: 0 });
  };
  const form = element(
    "form",
    { class: "bar", onsubmit },
    element("label", {}, "Region", region),
    element("label", {}, "Samples", samples),
    element("button", { class: "button" }, "Show"),
  );
  const rows = element("section", { class: "rows" });
  main.append(form, contigs, rows);

  const go = followUrl(rows, async (state, go, signal) => {
    const { start, first_sample } = state;
    region.value = state.region ?? "";
    samples.value = state.samples ?? "";
    const selection = { region: state.region, samples: state.samples, start, first_sample };
    const asked = query({ ...selection, count: VARIANTS, sample_count: SAMPLES });
    const page = await getJson(`api/genotypes/${item.slug}${asked}`, signal);
    contigs.replaceChildren(...page.contigs.map((value) => element("option", { value })));
    if (!page.total) return note(state.region ? "No variants lie in this region." : "There are no variants.");
    const legend = Object.entries(KINDS).map(([kind, text]) => element("span", { class: `call ${kind}` }, text));
    const bar = element(
      "div",
      { class: "bar" },
      pager("variants", Number(start ?? 0), VARIANTS, page.total, (start) => go({ start })),
      pager("samples", Number(first_sample ?? 0), SAMPLES, page.total_samples, (first) => go({ first_sample: first })),
      element("div", { class: "legend" }, legend),
    );
    return [bar, page.variants.length ? callsTable(page) : note("No variants are this far on.")];
  });
}
