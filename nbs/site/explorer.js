// Draws the figures that geolip.viz.interactive packs into a page. Labels and captions are only ever set as text.
(() => {
  const LAYOUT = -1;
  const CONFIG = { displaylogo: false, displayModeBar: false };
  const WHY = "This page runs no Python: it looks up figures that were computed beforehand.";
  const FIXED = `${WHY} So these are fixed here, and move in Jupyter: `;
  const ALONE = `${WHY} Some values of the controls marked * were computed only as one change to a preset, so moving
    one control may move others to the nearest setting that there is. In Jupyter, all values combine freely.`;
  const library = new URL("plotly.min.js", document.currentScript.src);

  function add(parent, tag, properties = {}) {
    return parent.appendChild(Object.assign(document.createElement(tag), properties));
  }

  function least(items, cost) {
    return items.reduce((a, b) => (cost(b) < cost(a) ? b : a));
  }

  // Of the rows that give control `moved` this value, the one that moves the fewest other controls, and those least.
  function nearestRow(settings, from, moved, value) {
    const rows = [...settings.keys()].filter((row) => settings[row][moved] === value);
    const change = (index, i) => (index === settings[from][i] ? 0 : 1e6 + Math.abs(index - settings[from][i]));
    return least(rows, (row) => settings[row].reduce((sum, index, i) => sum + change(index, i), 0));
  }

  // The plotly figure for one row of the grid.
  function assemble({ pool, fixed, moving, rows }, row) {
    const figure = { data: [], layout: { uirevision: "kept" }, config: CONFIG };
    for (const [trace, path, entry] of [...fixed, ...moving.map((leaf, i) => [...leaf, rows[row][i]])]) {
      if (pool[entry] === null) continue;
      const keys = path.split(".");
      const last = keys.pop();
      const root = trace === LAYOUT ? figure.layout : (figure.data[trace] ??= {});
      keys.reduce((node, key) => (node[key] ??= {}), root)[last] = structuredClone(pool[entry]);
    }
    figure.layout.height ??= 450;
    return figure;
  }

  // The least width at which a figure's labels still have room. In a narrower column it is drawn so, and scaled down.
  function leastWidth(layout) {
    const hasColumns = Object.entries(layout).some(
      ([key, part]) => /^(xaxis|scene|polar)/.test(key) && (part.domain?.x ?? part.domain)?.[0] > 0,
    );
    return hasColumns ? 620 : 440;
  }

  // A control that the grid does not vary. A preset may still change its value.
  function addFixed(line, { label, texts }) {
    line.append(line.hidden ? FIXED : " · ", `${label} `);
    line.hidden = false;
    const readout = add(line, "b");
    return { write: (index) => (readout.textContent = texts[index]) };
  }

  // A slider or selector over a control's precomputed stops. A preset may lie between stops: the readout is exact.
  function addControl(panel, { label, slider, texts, stops, alone }, onInput) {
    const box = add(panel, "label");
    add(box, "span", { textContent: alone ? `${label} *` : label });
    const input = slider ? add(box, "input", { type: "range", min: 0, max: stops.length - 1 }) : add(box, "select");
    const readout = slider ? box.insertBefore(document.createElement("b"), input) : null;
    input.setAttribute("aria-label", label);
    if (!slider) {
      texts.forEach((text, i) => {
        const absent = !stops.includes(i);
        add(input, "option", { textContent: text, value: i, disabled: absent, hidden: absent });
      });
    }
    input.addEventListener("input", () => onInput(slider ? stops[input.value] : Number(input.value)));
    const nearest = (index) => least(stops, (stop) => Math.abs(stop - index));
    return {
      write(index) {
        input.value = slider ? stops.indexOf(nearest(index)) : index;
        if (!slider) return;
        readout.textContent = texts[index];
        input.setAttribute("aria-valuetext", texts[index]);
      },
    };
  }

  async function mount(root) {
    const content = JSON.parse(root.querySelector("script").textContent);
    const { controls = [], presets = [], settings = [[]], frames = [], caption } = content;
    let current = 0;

    const bar = add(root, "div", { className: "presets", hidden: !presets.length });
    const buttons = presets.map(([name, row]) => add(bar, "button", { textContent: name, onclick: () => go(row) }));
    const panel = add(root, "div", { className: "controls" });
    const line = add(root, "p", { className: "fixed", hidden: true });
    const follow = (i) => (value) => go(nearestRow(settings, current, i, value));
    const inputs = controls.map((c, i) => (c.stops.length > 1 ? addControl(panel, c, follow(i)) : addFixed(line, c)));
    const viewport = add(root, "div", { className: "viewport" });
    const plot = add(viewport, "div", { className: "plot" });
    if (controls.some((c) => c.alone)) add(root, "p", { className: "fixed", textContent: ALONE });
    if (caption) add(root, "figcaption", { textContent: caption });

    function fit(layout) {
      const width = Math.max(viewport.clientWidth, leastWidth(layout));
      const scale = viewport.clientWidth / width;
      Object.assign(plot.style, { width: `${width}px`, transform: scale < 1 ? `scale(${scale})` : "" });
      viewport.style.height = `${layout.height * scale}px`;
      return width;
    }

    async function go(row) {
      current = row;
      inputs.forEach((input, i) => input.write(settings[row][i]));
      buttons.forEach((button, i) => button.setAttribute("aria-pressed", presets[i][1] === row));
      const figure = assemble(content, row);
      figure.layout.width = fit(figure.layout);
      await Plotly.react(plot, figure);
      root.dataset.row = row;
    }

    await go(0);
    if (frames.length) await Plotly.addFrames(plot, frames);
    const refit = () => {
      const width = fit(plot.layout);
      if (width !== plot.layout.width) Plotly.relayout(plot, { width });
    };
    new ResizeObserver(() => requestAnimationFrame(refit)).observe(viewport);
  }

  const roots = document.querySelectorAll("figure.explorer");
  if (roots.length) add(document.head, "script", { src: library, onload: () => roots.forEach(mount) });
})();
