// Some rounds at a time, with a row for each task and for each device that they chose.

const MOST_ROWS = 24, NARROW_PX = 500;
const PARTS = [
  ["download", "download"], ["compute", "compute"], ["upload", "upload"], ["other", "delay"],
  ["idle", "idle"], ["missed", "did not count"], ["working", "under way"],
];
const UNCOUNTED = ["late", "lost", "failed", "rejected", "declined", "surplus"];
const byName = new Intl.Collator("en", { numeric: true }).compare;

// The last of them: as many as leave the rows readable.
function fitting(laps, most) {
  const ids = new Set(), kept = [];
  for (const lap of laps.slice(-most).reverse()) {
    const more = lap.bars.filter(([id]) => !ids.has(id));
    if (kept.length && more.length && ids.size + more.length > MOST_ROWS) break;
    more.forEach(([id]) => ids.add(id));
    kept.unshift(lap);
  }
  return [kept, [...ids].sort(byName)];
}

// Each is a part's name, its start and its length.
function pieces(lap, [, outcome, start, download, compute, upload, end]) {
  const idle = ["idle", end, lap.finished_s - end];
  if (UNCOUNTED.includes(outcome)) return [["missed", start, end - start], idle];
  if (outcome !== "accepted") return [["working", start, end - start]];
  const delay = Math.max(0, end - start - download - compute - upload);
  let at = start;
  const worked = [["other", delay], ["download", download], ["compute", compute], ["upload", upload]];
  return [...worked.map(([part, length]) => [part, (at += length) - length, length]), idle];
}

function drawTimeline(view, offered) {
  const width = byId("timeline").clientWidth, narrow = width < NARROW_PX;
  const [laps, ids] = fitting(offered, narrow ? 4 : 8);
  if (!changed("timeline", [width, laps])) return laps;
  const tasks = view.tasks.map((task) => task.name).filter((name) => laps.some((lap) => lap.task === name));
  const trace = (color) => ({
    type: "bar", orientation: "h", hoverinfo: "text", width: 0.7, marker: { color }, base: [], x: [], y: [], hovertext: [],
  });
  const add = (to, row, start, length, text) => {
    to.y.push(row), to.base.push(start), to.x.push(length), to.hovertext.push(text);
  };
  const parts = new Map(PARTS.map(([part]) => [part, trace(colour(part))])), labels = new Map(PARTS);
  const rounds = {
    ...trace(), width: 0.86, textposition: "inside", insidetextanchor: "middle", textangle: 0,
    text: laps.map((lap) => String(lap.round)), constraintext: "none", textfont: { size: 11, color: colour("ink") },
    marker: { color: laps.map((lap) => `${taskColour(view, lap.task)}44`), line: { color: colour("card"), width: 1.5 } },
  };
  for (const lap of laps) {
    const length = lap.finished_s - lap.started_s, name = `${plain(lap.task)}, round ${lap.round}`;
    add(rounds, tasks.indexOf(lap.task), lap.started_s, length, `${name}: ${duration(length)}, ${counted(lap.chosen, "device")}`);
    for (const each of lap.bars) {
      const [id, outcome] = each, row = tasks.length + ids.indexOf(id);
      for (const [part, start, seconds] of pieces(lap, each).filter((piece) => piece[2] > 0)) {
        const what = part === "missed" || part === "working" ? outcome : labels.get(part);
        add(parts.get(part), row, start, seconds, `${plain(id)}: ${what}, ${duration(seconds)}<br>${name}`);
      }
    }
  }
  const used = PARTS.filter(([part], index) => index < 3 || parts.get(part).x.length);
  byId("timeline-key").replaceChildren(...used.map(([part, label]) => element("span", "", swatch(colour(part)), label)));
  const label = (name) => plain(shortened(name, narrow ? 14 : 24));
  const rows = [...tasks.map((name) => `<b>${label(name)}</b>`), ...ids.map(label)];
  const range = laps.length ? [Math.min(...laps.map((lap) => lap.started_s)), Math.max(...laps.map((lap) => lap.finished_s))] : [0, 10];
  plot("timeline", [...parts.values(), rounds], {
    barmode: "overlay",
    height: Math.max(230, 30 + 16 * rows.length),
    xaxis: { ticksuffix: " s", tickformat: ",.3~f", nticks: narrow ? 4 : 8, range },
    yaxis: {
      tickvals: rows.map((_, row) => row), ticktext: rows, ticksuffix: " ", ticklabelstandoff: 6,
      range: [Math.max(rows.length, 5) - 0.5, -0.5], showgrid: false, showticklabels: rows.length > 0,
    },
  });
  return laps;
}

// `end` counts commits. Without it the timeline follows the run.
async function showRounds(view, end) {
  const slider = byId("position");
  const first = view.status.live ? 0 : view.rounds - view.laps.length;
  Object.assign(slider, { min: first + 1, max: view.rounds, hidden: view.rounds < 2 });
  slider.value = end ?? view.rounds;
  let laps = view.laps;
  if (end !== null) {
    laps = view.status.live ? await ask(`rounds/${end}`) : laps.slice(0, end - first);
    if (slider.valueAsNumber !== end) return; // it has been moved on meanwhile
  }
  const drawn = drawTimeline(view, laps), done = drawn.filter((lap) => !lap.under_way).length;
  const last = end ?? view.rounds, cut = drawn.find((lap) => lap.chosen > lap.bars.length);
  const span = done > 1 ? `${whole(last - done + 1)} to ${whole(last)}` : whole(last);
  byId("shown").textContent = (done ? `${span} of ${counted(view.rounds, "round")}` : "")
    + (cut ? ` · the slowest ${cut.bars.length} of ${whole(cut.chosen)} devices` : "");
}
