import { addMetrics } from "./curves.js";
import { $, ask } from "./dom.js";
import { showEpisodes } from "./episodes.js";
import { isZoomed, showTimeline } from "./timeline.js";

const POLL_MS = 1000;

let edition, timeline;
let have = 0;

async function refresh() {
  const news = await ask("news", { edition, have });
  document.title = `${news.name} · Tandem`;
  const afresh = news.edition !== edition;
  if (afresh || news.metrics.length) {
    $("name").textContent = news.name;
    $("model").textContent = news.model;
    $("progress").textContent = news.metrics.length ? `Step ${news.metrics.at(-1).step}` : "No steps yet";
    [edition, have] = [news.edition, (afresh ? 0 : have) + news.metrics.length];
    addMetrics(news.metrics, afresh);
  }
  if (news.timeline !== timeline && !isZoomed()) {
    await showTimeline();
    timeline = news.timeline;
  }
  await showEpisodes(news);
}

function report(error) {
  $("problem").textContent = `Not up to date: ${error.message}`;
  $("problem").hidden = false;
}

addEventListener("unhandledrejection", (event) => report(event.reason));
for (;;) {
  if (!document.hidden || !edition) await refresh().then(() => ($("problem").hidden = true), report);
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
