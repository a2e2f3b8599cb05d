// A table that can be sorted, paged and downloaded. Beside it, Neuroglancer goes to a row's object.

import { element, followUrl, getJson, note, pager, problem, query, scrollingTable } from "./parts.js";
import { embedViewer } from "./viewer.js";

const ROWS = 50;

function heading(name, column, state, go) {
  const isSorted = state.sort === String(column);
  const isFalling = isSorted && state.descending === "1";
  const sort = () => go({ sort: String(column), descending: isSorted && !isFalling ? "1" : "", start: 0 });
  const order = isSorted && (isFalling ? "descending" : "ascending");
  const button = element("button", { id: `sort-${column}`, onclick: sort }, name);
  return element("th", { scope: "col", "aria-sort": order }, button);
}

export function showTable(main, item) {
  const rows = element("section", { class: "rows" });
  const place = element("div", { class: "viewer", hidden: true });
  const remark = element("div");
  main.append(remark, element("div", { class: "split" }, rows, place));
  let viewer;
  let chosen;

  async function visit(row, line) {
    chosen = row;
    rows.querySelector("[aria-current]")?.removeAttribute("aria-current");
    line.setAttribute("aria-current", "true");
    remark.replaceChildren();
    try {
      const position = await getJson(`api/tables/${item.slug}/position?row=${row}`);
      place.hidden = false;
      const { moveTo } = await (viewer ??= embedViewer(place, `of-${item.slug}`));
      if (chosen === row) moveTo(position);
    } catch (error) {
      remark.replaceChildren(problem(error.message));
    }
  }

  function tableRow(cells, row, areNumbers) {
    const onkeydown = (event) => {
      const next = { ArrowDown: line.nextElementSibling, ArrowUp: line.previousElementSibling };
      if (event.key === "Enter") visit(row, line);
      else if (next[event.key]) {
        event.preventDefault();
        next[event.key].focus();
      }
    };
    const events = { tabindex: 0, onclick: () => visit(row, line), onkeydown };
    const line = element(
      "tr",
      item.has_objects ? { ...events, "aria-current": row === chosen && "true" } : {},
      cells.map((cell, column) => element("td", { class: areNumbers[column] && "number" }, cell)),
    );
    return line;
  }

  followUrl(rows, async (state, go, signal) => {
    const order = { sort: state.sort, descending: state.descending };
    const asked = query({ ...order, start: state.start, count: ROWS });
    const page = await getJson(`api/tables/${item.slug}${asked}`, signal);
    const bar = element(
      "div",
      { class: "bar" },
      pager("rows", Number(state.start ?? 0), page.count, page.total, (start) => go({ start })),
      element("a", { class: "button", href: item.path + query(order), download: true }, "Download CSV"),
      item.has_objects && element("span", { class: "hint" }, "Click a row to see its object."),
    );
    if (!page.rows.length) return [bar, note(page.total ? "No rows are this far on." : "The table has no rows.")];
    const headings = page.columns.map((name, column) => heading(name, column, state, go));
    const lines = page.rows.map((cells, i) => tableRow(cells, page.numbers[i], page.are_numbers));
    return [bar, scrollingTable(item.name, headings, lines)];
  });
}
