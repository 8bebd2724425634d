import { $, AXIS, element, number, onClick } from "./dom.js";
import { openStep } from "./episodes.js";

const MAIN = ["reward", "eval_reward", "response_length", "entropy", "logprob_gap", "grad_norm", "no_signal", "step_seconds"];
const HEIGHT = 120;
const STEP_TICKS = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

const series = new Map();
const charts = new Map();
let newest = 1;

function chart(name) {
  const value = element("output");
  const figure = element("figure", {}, element("figcaption", {}, element("b", { title: name }, name), value));
  const caption = ({ cursor, data: [steps, values] }) => {
    const at = cursor.idx ?? steps.length - 1;
    value.textContent = `${number(values[at])} at step ${steps[at]}`;
  };
  const colour = name.startsWith("eval") ? "#e07b1a" : "#2f6fde";
  const plot = new uPlot(
    {
      width: 300,
      height: HEIGHT,
      padding: [10, 20, 0, 0],
      legend: { show: false },
      cursor: { y: false, sync: { key: "steps" }, drag: { dist: 3 } },
      scales: {
        x: { time: false, range: (plot, low, high) => (zoomed(plot, low, high) ? [low, high] : [0, newest]) },
        y: { range: (_, low, high) => (low || high ? uPlot.rangeNum(low, high, 0.1, true) : [0, 1]) },
      },
      axes: [
        { ...AXIS, size: 22, incrs: STEP_TICKS },
        { ...AXIS, size: 54, space: 24, values: (_, ticks) => ticks.map(number) },
      ],
      series: [{}, { stroke: colour, width: 1.5, points: { size: 4, fill: colour } }],
      hooks: { setCursor: [caption], setData: [caption] },
    },
    series.get(name),
    figure,
  );
  onClick(plot, () => openStep(name.startsWith("eval") ? "evals" : "rollouts", plot.data[0][plot.cursor.idx]));
  const resizing = new ResizeObserver(() => plot.setSize({ width: figure.clientWidth, height: HEIGHT }));
  resizing.observe(figure);
  return { figure, plot, resizing };
}

// Charts that show everything share one range, whichever steps they have values for.
function zoomed({ data: [steps] }, low, high) {
  return steps.length > 1 && (low > steps[0] || high < steps.at(-1));
}

function drop(name) {
  const { figure, plot, resizing } = charts.get(name);
  resizing.disconnect();
  plot.destroy();
  figure.remove();
  charts.delete(name);
}

function layOut() {
  const wanted = $("find").value.trim().toLowerCase();
  const main = MAIN.filter((name) => series.has(name));
  const all = [...main, ...[...series.keys()].filter((name) => !MAIN.includes(name)).sort()];
  const names = wanted || $("all").checked ? all.filter((name) => name.toLowerCase().includes(wanted)) : main;
  if (charts.size && JSON.stringify(names) === JSON.stringify([...charts.keys()])) return;
  [...charts.keys()].forEach(drop);
  for (const name of names) charts.set(name, chart(name));
  const none = element("span", { className: "quiet" }, series.size ? "No metric matches." : "No metrics yet.");
  $("curves").replaceChildren(...(names.length ? [...charts.values()].map(({ figure }) => figure) : [none]));
}

export function addMetrics(rows, afresh) {
  const kept = new Set([...charts.values()].filter(({ plot }) => zoomed(plot, plot.scales.x.min, plot.scales.x.max)));
  if (afresh) {
    series.clear();
    [...charts.keys()].forEach(drop);
  }
  for (const { step, ...metrics } of rows) {
    newest = Math.max(step, 1);
    for (const [name, value] of Object.entries(metrics)) {
      if (!series.has(name)) series.set(name, [[], []]);
      series.get(name)[0].push(step);
      series.get(name)[1].push(value);
    }
  }
  for (const [name, each] of charts) each.plot.setData(series.get(name), !kept.has(each));
  layOut();
}

$("find").addEventListener("input", layOut);
$("all").addEventListener("input", layOut);
