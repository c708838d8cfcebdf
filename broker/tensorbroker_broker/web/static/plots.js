// Elements, and the few kinds of picture that the dashboard draws. Strings only ever become text nodes.

const WIDTH = 300;
const HEIGHT = 60;
const SHORTEST_SPAN_SECONDS = 60;

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// Makes a node's children like the given ones, and leaves alone whatever is so already. What the reader has
// selected, scrolled to or points at then stays, while the figures around it go on.
export function update(node, children) {
  const fresh = [...element("div", "", ...children).childNodes];
  const old = [...node.childNodes];
  for (const spare of old.slice(fresh.length)) spare.remove();
  fresh.forEach((child, n) => {
    if (!old[n]) return node.append(child);
    if (old[n].isEqualNode(child)) return;
    if (child.nodeType === Node.TEXT_NODE || !old[n].cloneNode().isEqualNode(child.cloneNode())) {
      return old[n].replaceWith(child);
    }
    update(old[n], [...child.childNodes]);
  });
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function meter(colour, fraction, label) {
  const filled = element("span", "");
  filled.style.width = `${Math.min(1, fraction || 0) * 100}%`;
  return element("span", "", element("span", `meter ${colour}`, filled), label);
}

// The least of 1, 2, 5, 10, ... that is not below the value. For bytes, of 1, 2, 4, 8, ...
function roundUp(value, binary) {
  if (binary) return 2 ** Math.ceil(Math.log2(value));
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 2, 5, 10].find((step) => step * decade >= value);
}

export function plot({ title, colour, format, least, binary }, seconds, values) {
  const end = seconds.at(-1) ?? 0;
  const span = Math.max(SHORTEST_SPAN_SECONDS, end - (seconds[0] ?? 0));
  const top = roundUp(Math.max(least, ...values), binary);
  const xs = seconds.map((time) => WIDTH * (1 - (end - time) / span));
  const line = values.map((value, n) => `${xs[n].toFixed(1)},${(HEIGHT * (1 - value / top)).toFixed(1)}`).join(" ");
  const picture = shape(
    "svg",
    { class: colour, viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": title },
    shape("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0,${y}H${WIDTH}`).join("") }),
    shape("path", { class: "area", d: line && `M${xs[0]},${HEIGHT} ${line} V${HEIGHT}Z` }),
    shape("path", { class: "line", d: line && `M${line}` }),
  );
  return element(
    "section",
    "plot",
    element("div", "heading", element("h2", "", title), element("output", "", format(values.at(-1) ?? 0))),
    picture,
    element("div", "axis", element("span", "", `last ${Math.round(span)} s`), element("span", "", `0 to ${format(top)}`)),
  );
}

// Each of `columns` is [label, count].
export function histogram(columns) {
  const total = columns.reduce((sum, [, count]) => sum + count, 0);
  const highest = Math.max(...columns.map(([, count]) => count));
  const parts = columns.map(([label, count]) => {
    const bar = element("span", "");
    bar.style.height = `${(100 * count) / highest}%`;
    const share = count ? `${Math.round((100 * count) / total)}%` : "\u00a0";
    return element("div", "", share, element("div", "column", bar), element("span", "quiet", label));
  });
  return element("div", "histogram", ...parts);
}
