"use strict";

// A chart's legend shows the values under the pointer.
for (const figure of document.querySelectorAll("figure")) {
  const columns = JSON.parse(figure.dataset.columns);
  if (columns.length === 0) continue;
  const [plot, cursor, pointer] = [".plot", ".cursor", ".pointer"].map((it) => figure.querySelector(it));
  const show = ([share, label, values], isPointed) => {
    cursor.style.cssText = isPointed ? `display: block; left: ${100 * share}%` : "";
    pointer.textContent = isPointed ? label : "";
    figure.querySelectorAll(".legend b").forEach((value, index) => (value.textContent = values[index]));
  };
  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const distance = ([share]) => Math.abs(share - (event.clientX - box.left) / box.width);
    show(columns.reduce((best, column) => (distance(column) < distance(best) ? column : best)), true);
  });
  plot.addEventListener("pointerleave", () => show(columns.at(-1), false));
}

// The flame graph's frames come in order: each before its callees. Their places are percentages of the whole.
const frames = [...document.querySelectorAll(".flame button")].map((element) => {
  const { start, width, depth } = element.dataset;
  return { element, start: +start, end: +start + +width, depth: +depth };
});

function zoomTo(focus) {
  const scale = 100 / (focus.end - focus.start);
  for (const { element, start, end, depth } of frames) {
    const left = (Math.max(start, focus.start) - focus.start) * scale;
    const width = (Math.min(end, focus.end) - focus.start) * scale - left;
    element.hidden = width / scale < 0.01;
    element.classList.toggle("caller", depth < focus.depth);
    Object.assign(element.style, { left: `${left}%`, width: `${width}%` });
  }
}

function search(text) {
  let [matched, reached] = [0, 0];
  for (const { element, start, end } of frames) {
    const isMatch = text !== "" && element.textContent.toLowerCase().includes(text.toLowerCase());
    element.classList.toggle("match", isMatch);
    if (isMatch && end > reached) [matched, reached] = [matched + end - Math.max(start, reached), end];
  }
  document.querySelector(".flame").classList.toggle("searched", text !== "");
  document.querySelector("#flame output").textContent = text === "" ? "" : `${+matched.toFixed(1)}% matched`;
}

frames.forEach((frame) => frame.element.addEventListener("click", () => zoomTo(frame)));
document.querySelector("#flame input")?.addEventListener("input", (event) => search(event.target.value));
document.addEventListener("keydown", (event) => event.key === "Escape" && frames.length > 0 && zoomTo(frames[0]));
