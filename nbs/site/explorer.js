// Puts controls on the figures that geolip.viz.interactive packs into a page. Labels are only ever set as text.
(() => {
  const FIXED = "This page looks up figures that were computed beforehand. In Jupyter these move too: ";

  function add(parent, tag, properties = {}) {
    return parent.appendChild(Object.assign(document.createElement(tag), properties));
  }

  // Undo `_share`: `{"$": n}` stands for entry n of the pool.
  function expand(node, pool) {
    if (Array.isArray(node)) return node.map((item) => expand(item, pool));
    if (node === null || typeof node !== "object") return node;
    if ("$" in node) return expand(pool[node.$], pool);
    return Object.fromEntries(Object.entries(node).map(([key, value]) => [key, expand(value, pool)]));
  }

  // A slider or a selector. Returns the function that shows it at one of its stops.
  function addControl(panel, { label, slider, texts }, onInput) {
    const box = add(panel, "label");
    add(box, "span", { textContent: label });
    const readout = slider && add(box, "b");
    const input = slider ? add(box, "input", { type: "range", min: 0, max: texts.length - 1 }) : add(box, "select");
    if (!slider) texts.forEach((text, value) => add(input, "option", { textContent: text, value }));
    input.setAttribute("aria-label", label);
    input.addEventListener("input", () => onInput(Number(input.value)));
    return (stop) => {
      input.value = stop;
      if (slider) input.setAttribute("aria-valuetext", (readout.textContent = texts[stop]));
    };
  }

  // A button that walks a control through its stops, from the first if it stands at the last.
  function addPlay(panel, count, where, goTo) {
    const button = add(panel, "button", { textContent: "play", className: "play" });
    let playing = null;
    const stop = () => ([playing, button.textContent] = [null, "play"]);
    button.onclick = async () => {
      if (playing) return stop();
      const mine = (playing = {});
      button.textContent = "pause";
      for (let next = (where() + 1) % count; playing === mine; next++) {
        await Promise.all([goTo(next), new Promise((done) => setTimeout(done, Math.min(700, 6000 / count)))]);
        if (playing === mine && next === count - 1) stop();
      }
    };
    return stop;
  }

  function mount(root) {
    const { pool, figures, controls = [], start = [], presets = [], caption } = JSON.parse(root.firstChild.textContent);
    let setting = start;
    let pause = () => {};

    if (caption) add(root, "figcaption", { textContent: caption }); // first, because a phone's panels run on below
    const bar = add(root, "div", { className: "presets", hidden: !presets.length });
    const chosen = (preset) => setting.map((stop, i) => preset[i] ?? stop);
    const buttons = presets.map(([textContent, preset]) => add(bar, "button", { textContent, onclick: () => go(chosen(preset)) }));
    const panel = add(root, "div", { className: "controls" });
    const more = add(root, "details", { hidden: !controls.some((control) => control.more) });
    add(more, "summary", { textContent: "more" });
    const folded = add(more, "div", { className: "controls" });
    const writers = controls.map((control, i) => {
      if (control.texts.length === 1) return () => {};
      const [home, goTo] = [control.more ? folded : panel, (stop) => go(setting.with(i, stop))];
      const write = addControl(home, control, (stop) => (pause(), goTo(stop)));
      if (control.play) pause = addPlay(home, control.texts.length, () => setting[i], goTo);
      return write;
    });
    const fixed = controls.filter(({ texts }) => texts.length === 1).map(({ label, texts }) => `${label} (${texts})`);
    if (fixed.length) add(more.hidden ? root : more, "p", { className: "fixed", textContent: FIXED + fixed.join(" · ") });
    const plot = add(root, "div", { className: "plot" });

    // Every combination of stops is there, with the last control changing fastest.
    async function go(stops) {
      setting = stops;
      writers.forEach((write, i) => write(stops[i]));
      buttons.forEach((button, i) => button.setAttribute("aria-pressed", `${chosen(presets[i][1])}` === `${stops}`));
      const row = stops.reduce((sum, stop, i) => sum * controls[i].texts.length + stop, 0);
      await geolipFigures.draw(plot, expand(figures[row], pool));
      if (setting === stops) root.dataset.row = row;
    }

    // A globe is costly to set up, so each figure waits until the reader comes near.
    plot.style.height = `${expand(figures[0], pool).layout.height ?? 450}px`;
    const draw = (entries, observer) => entries.some((entry) => entry.isIntersecting) && (observer.disconnect(), go(setting));
    new IntersectionObserver(draw, { rootMargin: "400px" }).observe(root);
  }

  // figures.js holds plotly, which is large, so only a page with a figure loads it.
  const roots = document.querySelectorAll("figure.explorer");
  const mountAll = () => roots.forEach(mount);
  if (globalThis.geolipFigures) mountAll();
  else if (roots.length) add(document.head, "script", { src: new URL("figures.js", document.currentScript.src), onload: mountAll });
})();
