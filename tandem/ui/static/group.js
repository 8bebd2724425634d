import { $, ask, askLatest, element, fill, number, swatch } from "./dom.js";

const TRAINED = "#cfe0fc";
const BLANK = "#eceef2";
const VERSIONS = ["#cfe0fc", "#ffdcae", "#c5ecd5", "#e6d2fa", "#fbd0d6", "#f3efa8", "#bfecf0"];
// Fixed, so that a colour means the same in every step and run.
const GAPS = [0, 1e-4, 1e-3, 1e-2, 1e-1, 1];
const HEAT = ["#fff8e8", "#feeabf", "#fdd391", "#fcb16d", "#f98a5c", "#ee5f52"];

const versionColour = (version) => VERSIONS.at(version % VERSIONS.length);
const COLOURINGS = {
  mask: {
    colour: ({ trained }) => (trained ? TRAINED : BLANK),
    key: () => [swatch(TRAINED, "trained"), swatch(BLANK, "masked")],
  },
  version: {
    colour: ({ version }) => (version == null ? BLANK : versionColour(version)),
    key: (pieces) => [
      ...[...new Set(pieces.flatMap(({ version }) => version ?? []))]
        .sort((a, b) => a - b)
        .map((version) => swatch(versionColour(version), `version ${version}`)),
      swatch(BLANK, "none"),
    ],
  },
  gap: {
    colour: ({ gap }) => (gap == null ? BLANK : HEAT[GAPS.findLastIndex((least) => gap >= least)]),
    key: (pieces) =>
      pieces.some(({ gap }) => gap != null)
        ? [...HEAT.map((colour, at) => swatch(colour, at ? `≥ ${number(GAPS[at])}` : `< ${number(GAPS[1])}`)), swatch(BLANK, "none")]
        : [element("span", { className: "note" }, "No gaps are recorded for these samples.")],
  },
};

const askGroup = askLatest("group");
let shown;

export function status(sample) {
  const badge = element("span", { className: "status" }, sample.status);
  badge.dataset.status = sample.status;
  return badge;
}

export function pager(node, { page, size, total }, turn, suffix = "") {
  const button = (text, ariaLabel, to) =>
    element("button", { ariaLabel, disabled: to < 0 || to * size >= total, onclick: () => turn(to) }, text);
  const range = total ? `${page * size + 1}–${Math.min((page + 1) * size, total)} of ${total}` : "No samples";
  node.replaceChildren(element("span", {}, range + suffix), button("‹", "Previous", page - 1), button("›", "Next", page + 1));
}

function token(piece) {
  const { text, ids, trained, version, logprobs, gap } = piece;
  const facts = [`id ${ids.join(", ")}`, trained ? "trained" : "masked"];
  if (version != null) facts.push(`version ${version}`);
  if (logprobs.length) facts.push(`logprob ${logprobs.map(number).join(", ")}`);
  if (gap != null) facts.push(`gap ${number(gap)}`);
  const node = element("span", { title: facts.join("\n") }, text);
  node.classList.toggle("masked", !trained);
  node.classList.toggle("newline", text.startsWith("\n"));
  node.style.background = COLOURINGS[$("colour").value].colour(piece);
  return node;
}

const prompt = (text) => element("pre", { className: "prompt" }, text);

function card(sample, sharesPrompt) {
  const heading = element(
    "div",
    { className: "bar" },
    element("b", {}, sample.reward == null ? "Unscored" : `Reward ${number(sample.reward)}`),
    status(sample),
    element("span", { className: "quiet end" }, `line ${sample.line}`),
  );
  const node = element("article", { className: sample.line === shown.place.line ? "chosen" : "" }, heading);
  if (!sharesPrompt) node.append(prompt(sample.prompt));
  node.append(fill(element("pre", { className: "tokens" }), sample.pieces.map(token)));
  if (sample.cut) {
    const onclick = async () => {
      Object.assign(sample, ...(await ask("whole", { ...shown.place, line: sample.line })));
      draw();
    };
    node.append(element("button", { onclick }, `Show all ${sample.length} tokens`));
  }
  if (sample.error) node.append(element("pre", { className: "error" }, sample.error));
  const facts = sample.details.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  const label = sample.details.find(([name]) => name === "label");
  const summary = element("summary", {}, `${sample.length} tokens${label ? `, label ${label[1]}` : ""}`);
  node.append(element("details", {}, summary, element("dl", {}, ...facts)));
  return node;
}

function draw() {
  const { samples, place } = shown;
  $("group").hidden = !samples.length;
  if (!samples.length) return;
  const sharesPrompt = samples.every((sample) => sample.prompt === samples[0].prompt);
  $("group-name").textContent = `Group ${samples[0].group ?? "–"} of step ${place.step}`;
  fill($("shared"), sharesPrompt ? [prompt(samples[0].prompt)] : []);
  for (const node of $("shared").children) node.scrollTop = node.scrollHeight;
  fill($("cards"), samples.map((sample) => card(sample, sharesPrompt)));
  fill($("key"), COLOURINGS[$("colour").value].key(samples.flatMap((sample) => sample.pieces)));
  pager($("group-pages"), shown, (page) => showGroup(place, page));
}

// A line of -1 is in no group, which hides the panel.
export async function showGroup(place, page) {
  const answer = await askGroup({ ...place, page });
  if (!answer) return;
  shown = { ...answer, place };
  draw();
}

$("colour").addEventListener("input", draw);
