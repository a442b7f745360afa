// What CSS cannot decide: an equation too wide for its column shrinks, and a table too wide becomes a list of its rows.
(() => {
  const SMALLEST = 12; // pixels; an equation that would need less scrolls instead
  const overflows = (node) => node.scrollWidth > node.clientWidth + 1;

  function fitEquation(math) {
    math.style.fontSize = "";
    let size = parseFloat(getComputedStyle(math).fontSize);
    while (overflows(math) && (size -= 0.5) >= SMALLEST) math.style.fontSize = `${size}px`;
  }

  function fitTable(table) {
    const headings = [...(table.tHead?.rows[0].cells ?? [])].map((cell) => cell.innerText || cell.textContent);
    for (const cell of table.querySelectorAll("tbody :is(td, th)")) cell.dataset.label ??= headings[cell.cellIndex] ?? "";
    table.classList.remove("stacked");
    table.classList.toggle("stacked", overflows(table));
  }

  const main = document.querySelector("main");
  let width = null;
  new ResizeObserver(() => {
    if (width === main.clientWidth) return;
    width = main.clientWidth;
    requestAnimationFrame(() => {
      main.querySelectorAll("math[display=block]").forEach(fitEquation);
      main.querySelectorAll("table").forEach(fitTable);
      main.dataset.fitted = width;
    });
  }).observe(main);
})();
