// The verdict, the pools, the workers, the tenants and the replicas; and the loop that keeps it all fresh.
const REFRESH_MS = 1000, STALE_MS = 5000, FEW_WORKERS = 20;
const MARKS = {well: "", degraded: "⚠ ", limited: "⚠ ", failing: "✕ ", down: "✕ "};
const REVISIONS = {unknown: "not probed yet, so it works alone", unverified: "unverified: its weights cannot be compared"};
let data = null, freshAt = Date.now(), failure = "", showsAllWorkers = false, hasChosenFleet = false;

function poolCard(fleet, pool) {
  const isAtFault = fleet.stage == pool.stage;
  const tone = !pool.serving ? "bad" : pool.serving < pool.workers ? "warn" : "dim";
  const facts = [`${percent(pool.use)} used`, `${number(pool.working)} working`, `${number(pool.backlog)} waiting`];
  if (pool.held) facts[2] += ` (${number(pool.held)} in the proxy)`;
  const isShort = pool.is_full && pool.wanted <= pool.serving;
  facts.push(isShort ? "more workers wanted if this lasts" : `${plural(pool.wanted, "worker")} wanted`);
  return coloured(make("section", `card pool${isAtFault ? " limits" : ""}`,
    make("div", "row", make("h3", "", pool.stage), isAtFault && fleet.level == "limited" && make("span", "warn", pool.is_full ? "bottleneck" : "too slow"),
      make("span", tone, pool.workers ? `${pool.serving} of ${pool.workers} in service` : "no workers")),
    make("div", "bar", coloured(make("i", ""), pool.stage, pool.use)),
    make("div", "dim", facts.join(" · "))), pool.stage);
}

// The tone, a word and the reason. Workers that need a look get the lowest rank.
function condition(worker) {
  const since = `for ${duration(Math.round(worker.state_seconds) || 1)}`, last = worker.failures[0];
  if (worker.state == "ejected") return [0, "bad", `✕ down ${since}`, worker.reason];
  if (worker.state == "stopped") return [2, "dim", `stopped ${since}`, "it was drained"];
  if (worker.failing) return [0, "bad", "✕ failing", last?.error];
  if (worker.state == "removed") return [2, "dim", "removed", "empty, so it can be stopped"];
  if (worker.state == "draining") {
    return [1, "warn", `draining ${since}`, worker.requests ? `${plural(worker.requests, "request")} left` : "empty, so it can be stopped"];
  }
  if (worker.difference) return [0, "warn", "⚠ differs", worker.difference];
  if (worker.state == "up") return [3, "good", `● up ${since}`, REVISIONS[worker.revision]];
  return [1, "warn", `${worker.state == "reduced" ? "reduced share" : "backed off"} ${since}`, worker.reason];
}

function workerRow(worker) {
  const [, tone, word, reason] = condition(worker), last = worker.failures[0];
  const speed = [
    worker.call_seconds && `${duration(worker.call_seconds)} ${worker.stage == "decode" ? "to answer" : "a call"}`,
    worker.stage == "decode" && worker.token_seconds && `${duration(worker.token_seconds)} a token`,
  ];
  const failed = worker.recent_failures && make("span", "bad", `${worker.recent_failures} of the last ${plural(worker.recent_calls, "call")}`);
  const items = worker.media_items ? `, ${plural(worker.media_items, "media item")}` : "";
  return [
    [worker.url, make("span", "dim", `${worker.fleet} ${worker.stage}${items}`)],
    [make("span", tone, word), reason && make("span", "dim", reason)],
    number(worker.working), number(worker.waiting), worker.stage == "encode" ? NONE : percent(worker.kv_use),
    speed.filter(Boolean).join(", ") || NONE,
    last ? [failed || null, make("span", "dim", `${clock(last.time)} ${last.error}`)] : NONE,
  ];
}

function drawWorkers() {
  const words = byId("worker-search").value.toLowerCase().split(/\s+/);
  const text = worker => [worker.url, worker.fleet, worker.stage, condition(worker)[2]].join(" ").toLowerCase();
  const workers = [...data.workers, ...data.removed].filter(worker => words.every(word => text(worker).includes(word)));
  workers.sort((a, b) => condition(a)[0] - condition(b)[0]);
  fill(byId("workers"), (showsAllWorkers ? workers : workers.slice(0, FEW_WORKERS)).map(workerRow), "None.");
  const textContent = showsAllWorkers ? "Show fewer" : `Show all ${workers.length}`;
  Object.assign(byId("all-workers"), {hidden: workers.length <= FEW_WORKERS, textContent});
}

function tenantRow(tenant) {
  const quotas = Object.entries(tenant.quotas).map(([name, used]) =>
    make("div", used >= 0.9 ? "warn" : "", `${percent(used)} of ${name.replaceAll("_", " ")}`));
  return [
    tenantName(tenant.name), number(tenant.in_flight - tenant.waiting), number(tenant.waiting), number(tenant.requests_per_s),
    make("span", tenant.failed_per_s ? "bad" : "", number(tenant.failed_per_s)),
    make("span", tenant.refused_per_s ? "warn" : "", number(tenant.refused_per_s)), number(tenant.tokens_per_s),
    duration(tenant.ttft_p90), quotas.length ? quotas : NONE,
  ];
}

function replicaRow(replica) {
  const state = replica.silent_seconds ? [make("span", "bad", `✕ silent for ${duration(replica.silent_seconds)}`)]
    : replica.reload_failure ? [make("span", "warn", "⚠ not reloaded"), make("span", "dim", replica.reload_failure)]
    : [make("span", "good", "● up")];
  return [
    [replica.name, replica.is_this ? make("span", "dim", "serves this page") : null], state, replica.version,
    number(replica.processes), replica.silent_seconds ? NONE : number(replica.in_flight - replica.held),
  ];
}

function drawFleetChoice() {
  const choice = byId("chart-fleet"), names = data.fleets.map(fleet => fleet.name);
  if (JSON.stringify([...choice.options].map(option => option.value)) != JSON.stringify(names)) {
    choice.replaceChildren(...names.map(name => new Option(name, name, false, name == choice.value)));
  }
  const worst = data.fleets.findIndex(fleet => fleet.level == data.level);
  if (!hasChosenFleet && data.level != "well" && worst >= 0) choice.selectedIndex = worst;
  byId("chart-choice").hidden = names.length == 1;
  drawCharts(data.fleets[choice.selectedIndex]);
}

function draw() {
  const verdict = byId("verdict"), className = `banner ${data.level}`;
  // A screen reader is told when the level changes, and not of every new figure.
  if (verdict.className != className) byId("announcement").textContent = data.summary;
  verdict.className = className;
  redraw(verdict, [MARKS[data.level] + data.summary]);
  redraw(byId("notices"), data.notices.map(notice =>
    make("p", "banner degraded", notice.time && `${clock(notice.time)} `, notice.text)));
  redraw(byId("fleets"), data.fleets.flatMap(fleet => [
    make("h2", "", `Fleet ${fleet.name}`, fleet.weight != null && make("span", "dim", ` weight ${fleet.weight}`)),
    make("div", "cards pools", ...fleet.pools.map(pool => poolCard(fleet, pool))),
  ]));
  drawFleetChoice();
  drawWorkers();
  byId("tenant-section").hidden = !data.tenants.length;
  drawTenantChoice(data.tenants.map(tenant => tenant.name));
  fill(byId("tenants"), data.tenants.map(tenantRow), "");
  byId("replica-section").hidden = data.replicas.length == 1;
  fill(byId("replicas"), data.replicas.map(replicaRow), "");
}

function showAge() {
  const isStale = Boolean(failure) || (!document.hidden && Date.now() - freshAt > STALE_MS);
  const text = `✕ Out of date since ${clock(freshAt / 1000)}: ${failure || "the proxy does not answer"}.`;
  if (byId("stale").textContent != text) byId("stale").textContent = text;
  byId("stale").hidden = !isStale;
  document.body.classList.toggle("is-stale", isStale);
  document.title = `${isStale ? "✕ Out of date · " : MARKS[data?.level] ?? ""}epd-proxy`;
  const paused = document.querySelector(".is-paused") ? ", but paused where you are" : "";
  if (data) byId("state").textContent = isStale ? "" : `${number(data.running)} under way, ${number(data.waiting)} waiting in the proxy · Live${paused}`;
}

async function refresh() {
  try {
    [data] = await Promise.all([ask({data: ""}), refreshRequests()]);
    draw();
    [freshAt, failure] = [Date.now(), ""];
  } catch (error) {
    failure = error instanceof TypeError || error.name == "TimeoutError" ? "the proxy does not answer" : error.message;
  }
  showAge();
  setTimeout(refresh, REFRESH_MS);
}

byId("worker-search").oninput = () => data && drawWorkers();
byId("chart-fleet").onchange = () => { hasChosenFleet = true; drawFleetChoice(); };
byId("all-workers").onclick = () => { showsAllWorkers = !showsAllWorkers; drawWorkers(); };
setInterval(showAge, REFRESH_MS);
refresh();
