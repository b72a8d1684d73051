// Draws a Gantt chart of a few rounds, with a row for each task and for each chosen device.

const MOST_ROWS = 24, NARROW_PX = 500;
const PARTS = [
  ["download", "download"], ["compute", "compute"], ["upload", "upload"], ["other", "delay"],
  ["idle", "idle"], ["missed", "did not count"], ["working", "under way"],
];
const UNCOUNTED = ["late", "lost", "failed", "rejected", "declined", "surplus"];
const byName = new Intl.Collator("en", { numeric: true }).compare;

// Returns the latest rounds whose devices fit in MOST_ROWS rows, and those devices' ids.
function roundsThatFit(rounds, most) {
  const ids = new Set(), kept = [];
  for (const round of rounds.slice(-most).reverse()) {
    const more = round.bars.filter(([id]) => !ids.has(id));
    if (kept.length && more.length && ids.size + more.length > MOST_ROWS) break;
    more.forEach(([id]) => ids.add(id));
    kept.unshift(round);
  }
  return [kept, [...ids].sort(byName)];
}

// Splits a device's bar into [part, start, length] segments.
function segments(round, [, outcome, start, download, compute, upload, end]) {
  const idle = ["idle", end, round.finished_s - end];
  if (UNCOUNTED.includes(outcome)) return [["missed", start, end - start], idle];
  if (outcome !== "accepted") return [["working", start, end - start]];
  const delay = Math.max(0, end - start - download - compute - upload);
  let at = start;
  const worked = [["other", delay], ["download", download], ["compute", compute], ["upload", upload]];
  return [...worked.map(([part, length]) => [part, (at += length) - length, length]), idle];
}

function drawTimeline(view, offered) {
  const width = byId("timeline").clientWidth, narrow = width < NARROW_PX;
  const [rounds, ids] = roundsThatFit(offered, narrow ? 4 : 8);
  if (!hasChanged("timeline", [width, rounds])) return rounds;
  const tasks = view.tasks.map((task) => task.name).filter((name) => rounds.some((round) => round.task === name));
  const trace = (color) => ({
    type: "bar", orientation: "h", hoverinfo: "text", width: 0.7, marker: { color }, base: [], x: [], y: [], hovertext: [],
  });
  const add = (to, row, start, length, text) => {
    to.y.push(row), to.base.push(start), to.x.push(length), to.hovertext.push(text);
  };
  const parts = new Map(PARTS.map(([part]) => [part, trace(colour(part))])), labels = new Map(PARTS);
  const roundBars = {
    ...trace(), width: 0.86, textposition: "inside", insidetextanchor: "middle", textangle: 0,
    text: rounds.map((round) => String(round.round)), constraintext: "none", textfont: { size: 11, color: colour("ink") },
    marker: { color: rounds.map((round) => `${taskColour(view, round.task)}44`), line: { color: colour("card"), width: 1.5 } },
  };
  for (const round of rounds) {
    const length = round.finished_s - round.started_s, name = `${escapeHtml(round.task)}, round ${round.round}`;
    add(roundBars, tasks.indexOf(round.task), round.started_s, length, `${name}: ${duration(length)}, ${counted(round.chosen, "device")}`);
    for (const each of round.bars) {
      const [id, outcome] = each, row = tasks.length + ids.indexOf(id);
      for (const [part, start, seconds] of segments(round, each).filter((piece) => piece[2] > 0)) {
        const what = part === "missed" || part === "working" ? outcome : labels.get(part);
        add(parts.get(part), row, start, seconds, `${escapeHtml(id)}: ${what}, ${duration(seconds)}<br>${name}`);
      }
    }
  }
  const used = PARTS.filter(([part], index) => index < 3 || parts.get(part).x.length);
  byId("timeline-key").replaceChildren(...used.map(([part, label]) => element("span", "", swatch(colour(part)), label)));
  const label = (name) => escapeHtml(shortened(name, narrow ? 14 : 24));
  const rows = [...tasks.map((name) => `<b>${label(name)}</b>`), ...ids.map(label)];
  const range = rounds.length ? [Math.min(...rounds.map((round) => round.started_s)), Math.max(...rounds.map((round) => round.finished_s))] : [0, 10];
  plot("timeline", [...parts.values(), roundBars], {
    barmode: "overlay",
    height: Math.max(230, 30 + 16 * rows.length),
    xaxis: { ticksuffix: " s", tickformat: ",.3~f", nticks: narrow ? 4 : 8, range },
    yaxis: {
      tickvals: rows.map((_, row) => row), ticktext: rows, ticksuffix: " ", ticklabelstandoff: 6,
      range: [Math.max(rows.length, 5) - 0.5, -0.5], showgrid: false, showticklabels: rows.length > 0,
    },
  });
  return rounds;
}

// Shows the rounds up to the `end`th committed one, or the latest rounds if `end` is null.
async function showRounds(view, end) {
  const slider = byId("position");
  const first = view.status.live ? 0 : view.rounds - view.laps.length;
  Object.assign(slider, { min: first + 1, max: view.rounds, hidden: view.rounds < 2 });
  slider.value = end ?? view.rounds;
  let rounds = view.laps;
  if (end !== null) {
    rounds = view.status.live ? await fetchJson(`rounds/${end}`) : rounds.slice(0, end - first);
    if (slider.valueAsNumber !== end) return; // the slider moved while the request was in flight
  }
  const drawn = drawTimeline(view, rounds), done = drawn.filter((round) => !round.under_way).length;
  const last = end ?? view.rounds, cut = drawn.find((round) => round.chosen > round.bars.length);
  const span = done > 1 ? `${formatInteger(last - done + 1)} to ${formatInteger(last)}` : formatInteger(last);
  byId("shown").textContent = (done ? `${span} of ${counted(view.rounds, "round")}` : "")
    + (cut ? ` · the slowest ${cut.bars.length} of ${formatInteger(cut.chosen)} devices` : "");
}
