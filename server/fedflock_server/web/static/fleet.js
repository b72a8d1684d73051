// Draws the table of devices, and the reasons why each was chosen or left out.

const PAGE_ROWS = 15, HOT_C = 75;
const table = { key: "rounds_ended", descending: true, rows: PAGE_ROWS };

const megabits = (rate) => `${formatRough(rate / 1e6)} Mbit/s`;
const highlight = (text, alarming) => element("span", alarming ? "marked" : "", text);

// Each column is a key of a device's status, a heading, and a function that formats the value.
const COLUMNS = [
  ["id", "device", (id) => element("span", "", id)],
  ["state", "state", pill],
  ["cluster", "cluster", String],
  ["samples_per_second", "samples/s", formatRough],
  ["uplink_bits_per_second", "up", megabits],
  ["downlink_bits_per_second", "down", megabits],
  ["temperature_c", "temp.", (degrees) => highlight(`${formatInteger(degrees)} °C`, degrees >= HOT_C)],
  ["silent_s", "heard", (seconds) => (seconds < 1 ? "now" : `${duration(seconds)} ago`)],
  ["rounds", "share of rounds", (rounds, view) => {
    const share = rounds / (view.rounds || 1);
    return element("span", "", bar([share, colour("compute")]), percent(share, share && share < 0.1 ? 1 : 0));
  }],
  ["rounds_missed", "missed", (rounds) => highlight(formatInteger(rounds), rounds > 0)],
  ["rounds_ended", "last in", formatInteger],
  ["why", "last selection", (why) => {
    const end = why.indexOf(" (");
    return element("span", "", element("b", "", why.slice(0, end)), why.slice(end));
  }],
];

function heading(key, title, redraw) {
  const button = element("button", "", title), cell = element("th", key, button);
  button.onclick = () => {
    table.descending = table.key === key ? !table.descending : !["id", "why", "cluster"].includes(key);
    table.key = key;
    redraw();
  };
  return cell;
}

function compareDevices(one, other) {
  const [a, b] = [one[table.key], other[table.key]];
  if (a === null || b === null) return (a === null) - (b === null);
  return (typeof a === "string" ? byName(a, b) : a - b) * (table.descending ? -1 : 1);
}

function deviceRow(view, device) {
  return element("tr", "", ...COLUMNS.map(([key, title, show]) => {
    const known = device[key] !== null && device[key] !== "";
    const cell = element("td", known ? key : `${key} unknown`, known ? show(device[key], view) : "–");
    if (!["id", "state", "why"].includes(key)) cell.dataset.label = title;
    return cell;
  }));
}

function drawFleet(view) {
  const { devices } = view.status, query = byId("search").value.trim().toLowerCase();
  const states = new Map();
  for (const { state } of devices) if (state) states.set(state, (states.get(state) ?? 0) + 1);
  byId("census").textContent = [...states].sort().map(([state, number]) => `${formatInteger(number)} ${state}`).join(" · ");
  [...byId("fleet").tHead.rows[0].cells].forEach((cell, index) => {
    cell.ariaSort = COLUMNS[index][0] !== table.key ? null : table.descending ? "descending" : "ascending";
  });
  const found = devices.filter((device) => device.id.toLowerCase().includes(query) || device.state === query);
  const shown = found.sort(compareDevices).slice(0, table.rows);
  if (hasChanged("fleet", [view.rounds, shown])) {
    byId("fleet").tBodies[0].replaceChildren(...shown.map((device) => deviceRow(view, device)));
  }
  byId("more").hidden = found.length <= table.rows;
  byId("more").textContent = `Show more (${formatInteger(found.length - shown.length)} left)`;
}

const VERDICTS = ["chosen", "passed over", "too slow to answer", "busy", "resting", "away"];

function drawSelection(view, task) {
  const { selection } = task;
  if (!hasChanged("selection", [task.name, selection])) return;
  if (!selection) {
    const why = task.points.length && !view.status.live ? "The last selection is saved only when the run ends." : "No devices have been selected yet.";
    byId("selection").replaceChildren(element("p", "quiet", why));
    return;
  }
  const verdicts = [...new Set([...VERDICTS, ...Object.keys(selection.counts)])].filter((each) => selection.counts[each]);
  const groups = verdicts.flatMap((verdict) => {
    const listed = selection.devices.filter((device) => device.verdict === verdict);
    const unlisted = selection.counts[verdict] - listed.length;
    const rows = listed.flatMap((device) => [element("span", "", device.id), element("span", "quiet", device.facts)]);
    const rest = `${listed.length} of ${formatInteger(selection.counts[verdict])}; the Fleet table lists them all`;
    return [
      element("h3", "", pill(verdict), " ", unlisted ? element("span", "quiet", rest) : null),
      element("div", "pairs", ...rows),
    ];
  });
  const counts = verdicts.map((verdict) => `${formatInteger(selection.counts[verdict])} ${verdict}`).join(", ");
  const intro = `${task.selector}, for round ${formatInteger(selection.round)} on cluster ${selection.cluster}: ${counts}.`;
  byId("selection").replaceChildren(element("p", "", intro), ...groups);
}
