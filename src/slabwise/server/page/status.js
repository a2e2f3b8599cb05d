// Shows what the server is computing, and what has failed.

import { base, element } from "./parts.js";

const INTERVAL_MS = 1000;
const running = document.getElementById("running");
const failures = document.getElementById("failures");
const dismissed = new Set();

function progress({ name, label, fraction, s }) {
  const bar = element("progress", { value: fraction || null, "aria-label": `Progress of ${name}` });
  const share = fraction ? `${Math.round(100 * fraction)}%, ` : "";
  return element("p", {}, bar, ` ${name}: ${label}, ${share}${s} s`);
}

function failure(text) {
  const dismiss = () => {
    dismissed.add(text);
    line.remove();
  };
  const button = element("button", { onclick: dismiss }, "Dismiss");
  const line = element("p", { class: "error" }, element("span", {}, text), button);
  return line;
}

function showFailures(texts) {
  const wanted = texts.filter((text) => !dismissed.has(text));
  const shown = [...failures.querySelectorAll("span")].map((span) => span.textContent);
  if (wanted.join("\n") !== shown.join("\n")) failures.replaceChildren(...wanted.map(failure));
}

export async function watchStatus() {
  let longest = 0;
  for (;;) {
    try {
      const status = await (await fetch(`${base}api/status`)).json();
      running.replaceChildren(...status.running.map(progress));
      showFailures(status.failures.map(({ name, reason }) => `${name} failed: ${reason}`));
      if (status.frames) dispatchEvent(new CustomEvent("frames", { detail: status.frames }));
      if (longest && !status.running.length) {
        dispatchEvent(new CustomEvent("computed", { detail: longest }));
      }
      longest = status.running.length ? Math.max(longest, ...status.running.map(({ s }) => s)) : 0;
    } catch {
      running.replaceChildren();
      showFailures(["The server does not answer. Has it been stopped, or the tunnel closed?"]);
    }
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}
