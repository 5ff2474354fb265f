// Each line is its key in a fleet's history, its label and its colour.
const POOLS = ["encode", "prefill", "decode"];
const paced = key => [[`${key}_p50`, "median", "decode"], [`${key}_p90`, "p90", "hold"], [key, "objective", "bad"]];
const CHARTS = [
  {title: "Requests a second", format: number,
   lines: [["requests", "all", "decode"], ["failed", "failed", "bad"], ["refused", "429", "encode"], ["unrouted", "429 at the door", "hold"]]},
  {title: "Time to a stream's first token", format: duration, lines: paced("ttft")},
  {title: "Time per token", format: duration, lines: [...paced("tpot"), ["tpot_now", "on the workers", "prefill"]]},
  {title: "Backlog of each pool", format: number, lines: POOLS.map(stage => [`${stage}_backlog`, stage, stage])},
  {title: "Use of each pool", format: percent, top: 1, lines: POOLS.map(stage => [`${stage}_use`, stage, stage])},
  {title: "Reuse and bypass", format: percent, top: 1,
   lines: [["reused", "media reused", "good"], ["encode_bypassed", "encode skipped", "encode"],
           ["prefill_bypassed", "prefill skipped", "prefill"]]},
];
const HEIGHT = 120, SHOWN_SECONDS = 900, LEAST_SECONDS = 120;
const RECENT_POINTS = 6; // The legend shows no value that is older than these, which make 30 s.
const colour = name => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function newPlot(chart, lines) {
  const axis = {stroke: colour("dim"), grid: {stroke: colour("line"), width: 1}, ticks: {show: false}};
  const latest = (plot, place) => plot.data[place].slice(-RECENT_POINTS).findLast(value => value != null);
  return new uPlot({
    width: chart.body.clientWidth, height: HEIGHT, cursor: {drag: {x: false}, y: false, sync: {key: "all"}},
    scales: {
      x: {range: (_, first, last) => [Math.max(Math.min(first, last - LEAST_SECONDS), last - SHOWN_SECONDS), last]},
      y: {range: (_, __, most) => [0, chart.top ?? (1.1 * most || 1)]},
    },
    axes: [
      {...axis, size: 24, space: 70, incrs: [60, 120, 300], values: (_, times) => times.map(time => clock(time).slice(0, 5))},
      {...axis, size: 56, space: 25, values: (_, values) => values.map(chart.format)},
    ],
    series: [{}, ...lines.map(([, label, name]) => ({
      label, stroke: colour(name), width: 1.5, dash: label == "objective" ? [5, 4] : undefined,
      // A time between two idle stretches has no line, so it needs a dot.
      points: {show: chart.format == duration && label != "objective", size: 3},
      value: (plot, value, place, at) => chart.format(at == null ? latest(plot, place) : value),
    }))],
  }, [[], ...lines.map(() => [])], chart.body);
}

function drawCharts(fleet) {
  const history = {...fleet.history};
  for (const [key, seconds] of Object.entries(fleet.objective)) {
    if (seconds) history[key] = history.time.map(() => seconds);
  }
  for (const chart of CHARTS) {
    const lines = chart.lines.filter(([key]) => key in history), keys = lines.map(([key]) => key).join();
    if (chart.keys != keys) {
      chart.plot?.destroy();
      Object.assign(chart, {keys, plot: newPlot(chart, lines)});
    }
    chart.plot.setData([history.time, ...lines.map(([key]) => history[key])]);
  }
}

for (const chart of CHARTS) {
  chart.body = make("div", "");
  byId("charts").append(make("section", "card", make("h3", "", chart.title), chart.body));
  new ResizeObserver(() => chart.plot?.setSize({width: chart.body.clientWidth, height: HEIGHT})).observe(chart.body);
}
