import { $, askLatest, element, fill, number } from "./dom.js";
import { pager, showGroup, status } from "./group.js";

const askSamples = askLatest("samples");
let steps = { rollouts: [], evals: [] };
let step, line;
let page = 0;
let offered, drawn;

function row(sample, place) {
  const cells = [sample.line, sample.group ?? "–", number(sample.reward), status(sample), sample.length, sample.prompt, sample.response];
  const node = element("tr", { tabIndex: 0 }, ...cells.map((cell) => element("td", {}, cell)));
  node.classList.toggle("chosen", sample.line === line);
  node.onclick = () => {
    line = sample.line;
    $("follow").checked = false;
    for (const each of $("rows").children) each.classList.toggle("chosen", each === node);
    showGroup({ ...place, line });
  };
  node.onkeydown = (event) => event.key === "Enter" && node.click();
  return node;
}

function chooseStep() {
  const available = steps[$("kind").value];
  // After a rewind, or among held-out steps, the nearest earlier one stands in.
  const chosen = $("follow").checked ? available.at(-1) : (available.findLast((each) => each <= step) ?? available[0]);
  if (chosen !== step) [step, line, page] = [chosen, null, 0];
  if (offered !== available.join()) fill($("step"), available.map((each) => element("option", {}, each)));
  offered = available.join();
  $("step").value = step;
}

async function showList(force) {
  chooseStep();
  const place = { kind: $("kind").value, step };
  const answer = await askSamples({ ...place, page, low: $("low").value, high: $("high").value, status: $("status").value });
  const content = JSON.stringify([place, answer]);
  if (force) drawn = null;
  if (!answer || content === drawn) return;
  if (!answer.rows.some((sample) => sample.line === line)) line = answer.rows[0]?.line ?? -1;
  page = answer.page;
  fill($("rows"), answer.rows.map((sample) => row(sample, place)));
  const turn = (to) => {
    page = to;
    $("follow").checked = false;
    $("list").scrollTop = 0;
    showList();
  };
  pager($("list-pages"), answer, turn, answer.total < answer.unfiltered ? ` (${answer.unfiltered} in the step)` : "");
  drawn = content;
  await showGroup({ ...place, line }).catch((error) => {
    drawn = null; // So that the next poll tries again.
    throw error;
  });
}

export function showEpisodes(news) {
  const tokenizerChanged = $("no-tokenizer").hidden !== news.has_tokenizer;
  $("no-tokenizer").hidden = news.has_tokenizer;
  steps = news.steps;
  return showList(tokenizerChanged);
}

export function openStep(kind, chosen) {
  if (chosen == null) return;
  $("kind").value = kind;
  $("follow").checked = false;
  [step, line, page] = [chosen, null, 0];
  showList(true);
}

$("step").addEventListener("input", () => openStep($("kind").value, Number($("step").value)));
for (const id of ["kind", "follow", "low", "high", "status"]) {
  $(id).addEventListener("input", () => {
    page = 0;
    showList();
  });
}
