// Neuroglancer, in a frame. Its state is in the frame's URL, and from there in the page's.

import { base, element, getJson, note, problem, query } from "./parts.js";

// Neuroglancer stops asking for a chunk after some minutes of being told to ask again.
const GIVES_UP_S = 120;
const BARS_PIXELS = 60;

const fragment = (state) => `#!${encodeURIComponent(JSON.stringify(state))}`;

/** Lets the time slider grow with a recording. On the newest frame, it moves on to the next. */
function followFrames(frame) {
  let shown = "";
  addEventListener("frames", ({ detail: lengths }) => {
    const { viewer } = frame.contentWindow;
    if (shown === lengths.join("-") || !viewer?.coordinateSpace.value.valid) return;
    const { names, bounds } = viewer.coordinateSpace.value;
    const axis = names.indexOf("t");
    const isLive = !shown || viewer.position.value[axis] >= bounds.upperBounds[axis] - 1;
    shown = lengths.join("-");
    const { layers, position } = viewer.state.toJSON();
    const renamed = JSON.stringify(layers).replace(/(\/views\/[^/~]+)[^/]*/g, `$1~${shown}`);
    if (isLive && axis >= 0) position[axis] = Math.max(...lengths) - 1;
    viewer.state.restoreState({ layers: JSON.parse(renamed), position });
  });
}

/** Fills `place`, and gives a function that moves the view to a position. */
export async function embedViewer(place, scene, layout = "planes", hash = "") {
  place.replaceChildren(note("Loading…"));
  const size = { width: place.clientWidth, height: Math.max(place.clientHeight - BARS_PIXELS, 0) };
  const { state, remarks } = await getJson(`api/views/${scene}${query({ layout, ...size })}`);
  for (const layer of state.layers) layer.source = layer.source.replace("{base}", base);
  const client = `${base}v/client/`;
  const frame = element("iframe", { title: "Neuroglancer", src: client + (hash || fragment(state)) });
  place.replaceChildren(...remarks.map(problem), frame);
  addEventListener("computed", ({ detail: seconds }) => {
    if (seconds > GIVES_UP_S) frame.contentWindow.location.reload();
  });
  await new Promise((resolve) => frame.addEventListener("load", resolve));
  followFrames(frame);
  return {
    frame,
    // A change of the frame's URL could be overwritten by Neuroglancer's own before it is read.
    moveTo: (position) => frame.contentWindow.viewer.state.restoreState({ position }),
  };
}

export async function showViewer(main, scene) {
  const asked = Object.fromEntries(new URLSearchParams(location.search));
  const isPlanes = asked.layout !== "blocks";
  const other = new URLSearchParams({ ...asked, layout: isPlanes ? "blocks" : "planes" });
  const link = element("a", { class: "button", href: `?${other}` }, isPlanes ? "Three views" : "One view");
  document.getElementById("actions").append(link);
  const place = element("div", { class: "viewer" });
  main.append(place);
  const { frame } = await embedViewer(place, scene, asked.layout, location.hash);
  setInterval(() => {
    const { hash } = frame.contentWindow.location;
    if (hash !== location.hash) history.replaceState(null, "", location.search + hash);
  }, 500);
}
