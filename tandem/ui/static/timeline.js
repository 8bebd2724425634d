import { $, AXIS, askLatest, element, fill, number, onClick, swatch } from "./dom.js";
import { openStep } from "./episodes.js";

const COLOURS = new Map([
  ["wait", "#d5dae2"],
  ["train", "#2f6fde"],
  ["publish", "#9b51e0"],
  ["eval", "#e07b1a"],
  ["save", "#d6455d"],
  ["generate", "#2aa876"],
]);
const AXIS_HEIGHT = 22;

const askTimeline = askLatest("timeline");
let plot;

function draw(lanes, laneHeight, first, last) {
  const paint = (plot) => {
    const { ctx, bbox } = plot;
    const height = bbox.height / lanes.length;
    lanes.forEach(({ spans }, row) => {
      for (const [what, start, end] of spans) {
        const left = Math.max(plot.valToPos(start, "x", true), bbox.left);
        const right = Math.min(plot.valToPos(end, "x", true), bbox.left + bbox.width);
        ctx.fillStyle = COLOURS.get(what) ?? "#667085";
        if (right >= left) ctx.fillRect(left, bbox.top + (row + 0.12) * height, Math.max(right - left, 1), 0.76 * height);
      }
    });
  };
  let pointed;
  const point = (plot) => {
    const lane = lanes[Math.floor(plot.cursor.top / laneHeight)];
    const time = plot.posToVal(plot.cursor.left, "x");
    pointed = lane?.spans.findLast(([, start, end]) => start <= time && time <= end);
    const [what, start, end, step] = pointed ?? [];
    $("pointed").textContent = pointed ? `${lane.who}: ${what}, ${number(end - start)} s, step ${step}` : "";
  };
  const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });
  plot = new uPlot(
    {
      width: $("spans").clientWidth,
      height: AXIS_HEIGHT + lanes.length * laneHeight,
      padding: [0, 24, 0, 24],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { dist: 3 } },
      scales: { y: { range: [0, 1] } },
      axes: [{ ...AXIS, side: 0, size: AXIS_HEIGHT, space: 90, values: (_, ticks) => ticks.map(clock) }, { show: false }],
      series: [{}, {}],
      hooks: { draw: [paint], setCursor: [point] },
    },
    [[first, last], [null, null]],
    $("spans"),
  );
  onClick(plot, () => pointed && openStep("rollouts", pointed[3]));
}

export async function showTimeline() {
  const answer = await askTimeline({ last: $("last").value, count: $("count").value });
  if (!answer) return;
  const { steps, lanes } = answer;
  const order = new Intl.Collator("en", { numeric: true });
  lanes.sort((a, b) => (b.who === "trainer") - (a.who === "trainer") || order.compare(a.who, b.who));
  const spans = lanes.flatMap((lane) => lane.spans);
  const first = spans.reduce((time, [, start]) => Math.min(time, start), Infinity);
  const last = spans.reduce((time, [, , end]) => Math.max(time, end), -Infinity);
  const laneHeight = lanes.length > 12 ? 15 : 24;
  const scrolled = $("timeline").scrollTop;

  $("window").textContent = lanes.length ? `Steps ${steps[0]} to ${steps.at(-1)}` : "No timeline is recorded for these steps.";
  $("lanes").style.setProperty("--lane", `${laneHeight}px`);
  $("lanes").style.paddingTop = lanes.length ? `${AXIS_HEIGHT}px` : 0;
  const label = ({ who, busy }) => {
    const share = element("span", { className: "quiet" }, `${Math.round((100 * busy) / (last - first || 1))}% busy`);
    return element("div", { className: "lane" }, element("span", { title: who }, who), share);
  };
  fill($("lanes"), lanes.map(label));
  plot?.destroy();
  plot = null;
  if (lanes.length) draw(lanes, laneHeight, first, last);
  $("timeline").scrollTop = scrolled;
}

// New steps wait while the user looks at a detail.
export const isZoomed = () => plot && (plot.scales.x.min > plot.data[0][0] || plot.scales.x.max < plot.data[0][1]);

fill($("activities"), [...COLOURS].map(([what, colour]) => swatch(colour, what)));
new ResizeObserver(() => plot?.setSize({ width: $("spans").clientWidth, height: plot.height })).observe($("spans"));
$("count").addEventListener("input", showTimeline);
$("last").addEventListener("input", showTimeline);
