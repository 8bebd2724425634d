export const $ = (id) => document.getElementById(id);

// Strings among the children become text nodes. Nothing on this page is ever parsed as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// For lists too long to spread into arguments.
export function fill(node, children) {
  node.replaceChildren();
  for (const child of children) node.append(child);
  return node;
}

export function swatch(colour, name) {
  const box = element("i", { className: "swatch" });
  box.style.background = colour;
  return element("span", {}, box, name);
}

export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(2).replace(/\.?0+e/, "e");
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
}

export const AXIS = {
  stroke: "#667085",
  font: "11px system-ui, sans-serif",
  grid: { stroke: "#eef0f4", width: 1 },
  ticks: { show: false },
  gap: 4,
};

export async function ask(route, query) {
  // A URL that holds a password cannot be the base of a fetch.
  const url = new URL(`api/${route}`, location.origin + location.pathname);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  const reply = await fetch(url);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

// Like `ask`, but gives null for an answer that a later question has overtaken.
export function askLatest(route) {
  let asked = 0;
  return async (query) => {
    const turn = ++asked;
    const answer = await ask(route, query);
    return turn === asked ? answer : null;
  };
}

// A drag that zooms also ends in a click.
export function onClick(plot, handle) {
  let pressed;
  plot.over.addEventListener("mousedown", (event) => (pressed = event.clientX));
  plot.over.addEventListener("click", (event) => Math.abs(event.clientX - pressed) < 3 && handle());
}
