// Draws a plotly figure for the site, the report and Jupyter alike: `geolipFigures.draw(div, {data, layout})`.
// The figure follows the width of its div, its panels stack on a phone, the wheel and a swipe scroll the page,
// and its globes turn together and stay turned when the div is drawn again. Load plotly.js before drawing.
// Where Jupyter's own renderer draws one of our figures, the wheel and a finger are handled here all the same.
globalThis.geolipFigures ??= (() => {
  const NARROW = 560; // below this width in pixels, panels stack
  const LINE = 17; // the height of a line of a title
  const LETTER = 7.4; // a generous width for one of its letters
  const CONFIG = { displaylogo: false, displayModeBar: false, scrollZoom: false, showTips: false };
  const states = new WeakMap();
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  const scenesOf = (layout) => Object.keys(layout).filter((key) => /^scene\d*$/.test(key));
  const countLines = (text) => (text ? text.split("<br>").length : 0);

  // Break `text` at spaces to fit `width`. Tags take no room, and an entity counts as one letter.
  function wrap(text, width) {
    const length = (part) => part.replace(/<[^>]*>/g, "").replace(/&[^;\s]+;/g, "x").length;
    const fill = (lines, word) => {
      const longer = `${lines.at(-1)} ${word}`;
      return lines.length && length(longer) * LETTER <= width ? [...lines.slice(0, -1), longer] : [...lines, word];
    };
    return text.split("<br>").flatMap((line) => line.split(/ (?![^<]*>)/).reduce(fill, [])).join("<br>");
  }

  // The subplots in reading order. Their `x` and `y` are the layout's own domains, to be changed in place.
  function panelsOf({ data, layout }) {
    const panels = scenesOf(layout).map((key) => ({ key, globe: true, ...layout[key].domain }));
    for (const [key, axis] of Object.entries(layout).filter(([key]) => /^xaxis\d*$/.test(key))) {
      const y = layout[`yaxis${axis.anchor?.slice(1)}`]?.domain;
      panels.push({ key: key.replace("axis", ""), x: axis.domain, y });
    }
    const homeOf = (trace) => (/3d|surface/.test(trace.type) ? (trace.scene ?? "scene") : (trace.xaxis ?? "x"));
    const isTitle = (note, { x, y }) =>
      note.xref === "paper" && note.yref === "paper" && Math.abs(note.y - y[1]) < 1e-6 && x[0] <= note.x && note.x < x[1];
    return panels
      .filter((panel) => panel.x && panel.y)
      .map((panel) => ({
        ...panel,
        title: layout.annotations?.find((note) => isTitle(note, panel)),
        traces: data.filter((trace) => homeOf(trace) === panel.key),
      }))
      .sort((a, b) => Math.round(1e3 * (b.y[1] - a.y[1])) || a.x[0] - b.x[0]);
  }

  // Put the panels one under another, each with its title and colour bar, over a legend of this height.
  function stack(layout, panels, legend) {
    const heading = layout.title?.text;
    if (heading) Object.assign(layout.title, { yref: "container", y: 1, yanchor: "top", pad: { t: 18 } });
    let bottom = 0;
    for (const panel of panels) {
      if (panel.title) panel.title.text = wrap(panel.title.text, layout.width - 60);
      const own = (panel.y[1] - panel.y[0]) * (layout.height - 110);
      const chart = panels.length > 1 ? clamp(own, 110, 190) : own;
      panel.top = bottom + LINE * countLines(panel.title?.text) + 12;
      panel.height = panel.globe ? Math.min(layout.width - 30, own + 20) : chart;
      bottom = panel.top + panel.height + (panel.globe ? 4 : 54);
    }
    const last = panels.at(-1);
    const inner = last.top + last.height;
    for (const { x, y, top, height, title, traces } of panels) {
      Object.assign(x, [0, 1]);
      Object.assign(y, [Math.max(0, 1 - (top + height) / inner), 1 - top / inner]);
      if (title) Object.assign(title, { x: title.xanchor === "left" ? 0 : 0.5, y: y[1] });
      const bar = { x: 1, xanchor: "left", y: y[1], yanchor: "top", len: height / inner };
      for (const trace of traces) if (trace.colorbar) Object.assign(trace.colorbar, bar);
    }
    const t = heading ? LINE * countLines(heading) + 12 : 4;
    layout.margin = { l: panels.every((panel) => panel.globe) ? 10 : 56, r: 10, t, b: bottom - inner + legend };
    layout.height = inner + t + layout.margin.b;
  }

  // The figure as it should be drawn at this width, from where the reader has turned it.
  function fit({ figure, width, eye, zoom, legend, slim, config }) {
    const { data, layout, frames } = structuredClone(figure);
    Object.assign(layout, { width, height: layout.height ?? 450, uirevision: "kept" });
    if (data.some((trace) => /3d|surface/.test(trace.type) && !trace.scene)) layout.scene ??= {};
    if (layout.title?.text) layout.title.text = wrap(layout.title.text, width - 10);
    const panels = panelsOf({ data, layout });
    if (width < NARROW && panels.length) stack(layout, panels, legend);
    for (const key of scenesOf(layout)) {
      const scene = Object.assign(layout[key], { dragmode: false });
      if (eye) scene.camera = { ...scene.camera, eye: { ...eye } };
      for (const axis in scene.aspectratio) scene.aspectratio[axis] *= zoom * slim;
    }
    return { data, layout, frames, config: { ...CONFIG, ...config } };
  }

  // Do `job` after whatever is being drawn, unless a later job of its kind has come by then.
  function later(state, kind, job) {
    state.newest[kind] = job;
    const run = () => state.newest[kind] === job && job();
    return (state.queue = state.queue.then(run, run));
  }

  function paint(div, state) {
    const figure = fit(state);
    div.style.height = `${figure.layout.height}px`;
    return state.plotly.react(div, figure);
  }

  function redraw(div, state) {
    return later(state, "draw", async () => {
      state.width = div.clientWidth || 700;
      await paint(div, state);
      // These are known only once it has been drawn. A globe's size follows its panel's height, so a slim one cuts it off.
      const legend = state.width < NARROW ? Math.ceil(div.querySelector(".legend .bg")?.getAttribute("height") ?? 0) : 0;
      const panel = div.querySelector(".gl-container canvas")?.parentElement;
      const slim = Math.min(1, panel?.clientWidth / panel?.clientHeight || 1);
      if (legend !== state.legend || slim !== state.slim) await paint(div, Object.assign(state, { legend, slim }));
    });
  }

  // Turn every globe with the pointer that went down on one. A finger that sets off upward or downward scrolls.
  function drag(div, state, down) {
    const scenes = scenesOf(div.layout);
    const { x, y, z } = div.layout[scenes[0]].camera?.eye ?? { x: 1.25, y: 1.25, z: 1.25 };
    const radius = Math.hypot(x, y, z);
    const listening = new AbortController();
    const listen = (type, act) =>
      addEventListener(type, (event) => event.pointerId === down.pointerId && act(event), { signal: listening.signal });
    let turning = down.pointerType !== "touch";
    listen("pointermove", (event) => {
      const [right, lower] = [event.clientX - down.clientX, event.clientY - down.clientY];
      if (!(turning ||= Math.abs(right) > Math.max(6, Math.abs(lower)))) return;
      const longitude = Math.atan2(y, x) - right / 130;
      const latitude = clamp(Math.asin(z / radius) + lower / 130, -1.5, 1.5);
      const level = radius * Math.cos(latitude);
      state.eye = { x: level * Math.cos(longitude), y: level * Math.sin(longitude), z: radius * Math.sin(latitude) };
      const cameras = Object.fromEntries(scenes.map((key) => [`${key}.camera.eye`, { ...state.eye }]));
      later(state, "turn", () => state.plotly.relayout(div, cameras));
    });
    for (const type of ["pointerup", "pointercancel"]) listen(type, () => listening.abort());
  }

  const onGlobe = (event) => event.target.closest(".gl-container");

  // Leave scrolling to the page, and turn globes. In a figure that we did not draw, the mouse stays plotly's.
  function watch(div) {
    // Jupyter's renderer has a copy of plotly too, and the global is whichever was loaded last.
    const state = { plotly: globalThis.Plotly, eye: null, zoom: 1, legend: 0, slim: 1, newest: {}, queue: Promise.resolve() };
    // Plotly cancels these events, and the page could not scroll. A tap still reaches it, as a click.
    for (const type of ["wheel", "touchstart", "touchmove", "touchend"]) {
      const hide = (event) => (state.figure || !event.ctrlKey) && event.stopPropagation();
      div.addEventListener(type, hide, { capture: true, passive: true });
    }
    const turns = (event) => !event.button && onGlobe(event) && (state.figure || event.pointerType === "touch");
    div.addEventListener("pointerdown", (event) => turns(event) && drag(div, state, event));
    states.set(div, state);
    return state;
  }

  function attach(div) {
    const state = watch(div);
    const change = (values) => redraw(div, Object.assign(state, values));
    Object.assign(div.style, { contain: "inline-size", overflow: "hidden" });
    const zoom = (event) => {
      if (!event.ctrlKey || !onGlobe(event)) return; // a pinch on a trackpad comes as this too
      event.preventDefault();
      change({ zoom: clamp(state.zoom * Math.exp(-clamp(event.deltaY, -25, 25) / 100), 1, 8) });
    };
    div.addEventListener("wheel", zoom, { capture: true, passive: false });
    div.addEventListener("dblclick", (event) => onGlobe(event) && change({ eye: null, zoom: 1 }));
    const resized = () => div.clientWidth && state.width && div.clientWidth !== state.width && change({});
    new ResizeObserver(() => requestAnimationFrame(resized)).observe(div);
    return state;
  }

  // A figure that Jupyter drew is found when a pointer first comes over it. By then a browser has decided what the
  // finger may do, so that rule is set for all of plotly's figures. The others cancel their touches, and never notice.
  const rule = ".js-plotly-plot { touch-action: pan-y pinch-zoom }";
  document.head.append(Object.assign(document.createElement("style"), { textContent: rule }));
  for (const type of ["pointerover", "wheel"]) {
    const find = (event) => {
      const div = event.target.closest?.(".js-plotly-plot");
      if (div?.layout?.meta === "geolip" && !states.has(div)) watch(div);
    };
    addEventListener(type, find, { capture: true, passive: true });
  }

  const draw = (div, figure, config) => redraw(div, Object.assign(states.get(div) ?? attach(div), { figure, config }));
  return { draw, purge: (div) => states.get(div)?.plotly.purge(div) };
})();
