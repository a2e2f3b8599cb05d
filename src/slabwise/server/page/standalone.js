// The client in Neuroglancer's Python package listens for its own server's events, and complains
// while there are none. Answering would take one of the six connections that a browser allows for
// all tabs together, so it gets a source that opens and stays silent.
window.EventSource = class {
  constructor() {
    setTimeout(() => this.onopen?.());
  }

  close() {}
};

// If reading the first state takes over 400 ms, Neuroglancer writes it back to the URL halfway
// through. A layer of points is not ready for that, and the error deletes the image's layer.
// So its clock stands still until its scripts have run.
{
  const now = Date.now;
  const start = now();
  Date.now = () => start;
  addEventListener("DOMContentLoaded", () => (Date.now = now));
}
