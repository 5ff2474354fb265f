// The list of requests, and one request in detail.
const STAGES = ["queue", "fetch", "hold", "encode", "prefill", "decode", "stream"];
const DOING = {
  queue: "waits for admission", upload: "is being read", hold: "waits for room", encode: "at encode",
  prefill: "at prefill", decode: "at decode", stream: "streaming",
};
const KINDS = {recent: "Recent", running: "Running", failed: "Failed or retried", slow: "Slowest"};
const REASONS = {cached: "it had the prompt cached", load: "it had least to do", hash: "it is this prompt's home", copy: "its cache was hardly used", retry: "it was tried again"};
const SKIPS = {
  backlog: "it was backed up", cached: "the next worker had it cached", down: "none of its workers was in service",
  revision: "none of its workers had the same weights",
};
let kind = "recent", asked = 0, opened = null, wasOpenedByMouse = false;
const tenantName = name => name || "(auth.api_keys)";

function outcome(request) {
  if (request.status == null) return make("span", "", DOING[request.now]);
  const notes = [request.retries && `retried ${request.retries}×`, request.resumes.length && "broke"];
  const text = [request.status == 499 ? "hung up" : request.status, ...notes].filter(Boolean).join(", ");
  return make("span", request.status >= 500 ? "bad" : request.status >= 400 || notes.some(Boolean) ? "warn" : "good", text);
}

function media(request) {
  const counts = {};
  for (const item of request.items) counts[item.outcome] = (counts[item.outcome] ?? 0) + 1;
  const parts = Object.entries(counts).map(([how, count]) => `${count} ${how}`);
  return parts.join(", ") || (request.media ? plural(request.media, "item") : NONE);
}

const stagesOf = request => Object.entries(request.stages_ms).filter(([, ms]) => ms > 0);

function bar(request, longest) {
  const parts = stagesOf(request).map(([stage, ms]) => coloured(make("i", ""), stage, ms / longest));
  const title = stagesOf(request).map(([stage, ms]) => `${stage} ${millis(ms)}`).join(", ");
  return Object.assign(make("div", "bar", ...parts), {title, role: "img", ariaLabel: title});
}

function requestRow(request, longest) {
  const id = Object.assign(make("button", "id", request.request_id), {title: request.request_id});
  id.onclick = event => { wasOpenedByMouse = event.detail > 0; showDetail(request); byId("detail").showModal(); };
  return [
    id, make("time", "", clock(request.time)), outcome(request),
    [request.fleet, request.tenant].filter(Boolean).join(", ") || NONE,
    media(request), millis(request.first_token_ms), millis(request.ms), bar(request, longest),
  ];
}

function table(title, headings, rows) {
  if (!rows.length) return [];
  const body = make("tbody", ""), head = headings.map(text => make("th", text == "When" ? "wide" : "", text));
  const element = make("table", "", make("thead", "", make("tr", "", ...head)), body);
  fill(body, rows);
  return [make("h3", "", title), element];
}

function showDetail(request) {
  opened = request;
  const {tokens} = request, whole = request.ms || 1;
  const facts = {
    "Status": outcome(request), "Error": request.error && make("span", "bad", request.error),
    "Arrived": new Date(1000 * request.time).toLocaleString([], {hourCycle: "h23"}),
    "Reply's id": request.reply_id, "Route": request.route, "Fleet": request.fleet, "Model": request.model, "Tenant": request.tenant,
    "Replica": data?.replicas.length > 1 && request.replica,
    "Time": `${millis(request.ms)} in all` + (request.first_token_ms ? `, ${millis(request.first_token_ms)} to the first token` : ""),
    "Stages": bar(request, whole).title,
    "Tokens": tokens && `${tokens.estimated ? "about " : ""}${number(tokens.prompt)} prompt (${number(tokens.cached)} cached), ${number(tokens.output)} output`,
  };
  const span = call => {
    const part = coloured(make("i", ""), call.stage, call.ms / whole);
    part.style.marginLeft = `${100 * call.start_ms / whole}%`;
    return make("div", "bar", part);
  };
  const calls = request.calls.map(call => [
    call.stage, call.worker,
    [make("span", call.error ? "bad" : "", call.outcome), call.error && make("span", "dim", call.error)], millis(call.ms), span(call),
  ]);
  const decisions = [
    ...Object.entries(request.choices).map(([stage, choice]) => [stage,
      `Chosen because ${REASONS[choice.why] ?? `of the policy ${choice.why}`}, with about ` +
      `${plural(choice.cached_tokens, "token")} cached and ${millis(choice.backlog_ms)} of work ahead`]),
    ...Object.entries(request.bypassed).map(([stage, why]) =>
      [stage, `Skipped, since ${SKIPS[why] ?? why}`]),
    ...Object.entries(request.formats).map(([modality, format]) => [modality, `Sent as ${format}`]),
    ...request.resumes.map(each =>
      ["stream", `Lost ${each.worker} (${each.cause}); resume: ${each.outcome}, after ${millis(each.ms)}`]),
  ];
  const items = request.items.map(item => [item.part, item.outcome, item.encoder ?? NONE, `${number(item.bytes / 1000)} kB`]);
  byId("detail-title").textContent = `Request ${request.request_id}`;
  redraw(byId("detail-body"), [
    make("dl", "", ...Object.entries(facts).flatMap(([name, value]) => value ? [make("dt", "", name), make("dd", "", value)] : [])),
    ...table("Calls to workers", ["Stage", "Worker", "Outcome", "Took", "When"], calls),
    ...table("Decisions", ["About", "What"], decisions),
    ...table("Media", ["Part", "Outcome", "Encoder", "Size"], items),
  ]);
}

async function refreshRequests() {
  const turn = ++asked, search = byId("request-search").value.trim();
  const tenant = byId("request-tenant"), status = byId("request-status").value;
  const {requests} = await ask({requests: kind, id: search, status, ...tenant.selectedIndex > 0 && {tenant: tenant.value}});
  if (turn != asked) return;  // A later answer is on its way.
  const longest = Math.max(1, ...requests.map(request => request.ms));
  const none = search ? "No request with this id is kept. It may be older, or on a replica that is not listed here." : "None.";
  fill(byId("requests"), requests.map(request => requestRow(request, longest)), none);
  if (byId("detail").open && opened.status == null) {
    const found = (await ask({requests: kind, id: opened.request_id})).requests;
    showDetail(found.find(each => Math.abs(each.time - opened.time) < 0.1) ?? opened);
  }
}

function drawTenantChoice(names) {
  const choice = byId("request-tenant"), [all, ...listed] = choice.options;
  if (JSON.stringify(listed.map(option => option.value)) != JSON.stringify(names)) {
    const chosen = choice.selectedIndex > 0 ? choice.value : null;
    choice.replaceChildren(all, ...names.map(name => new Option(tenantName(name), name, false, name === chosen)));
  }
  choice.hidden = names.length < 2;
}

function choose(chosen) {
  kind = chosen;
  const isSearching = byId("request-search").value.trim();
  for (const button of byId("kinds").children) button.ariaPressed = !isSearching && button.value == kind;
  refreshRequests().catch(() => {});  // The page's own refresh reports a failure.
}

for (const [value, label] of Object.entries(KINDS)) {
  const onclick = () => { byId("request-search").value = ""; choose(value); };
  byId("kinds").append(Object.assign(make("button", "", label), {value, onclick, ariaPressed: value == kind}));
}
for (const name of ["search", "tenant", "status"]) byId(`request-${name}`).oninput = () => choose(kind);
// Closing gives the focus back to the list, which would then pause as it does for the keyboard.
byId("detail").onclose = () => wasOpenedByMouse && document.activeElement.blur();
byId("close-detail").onclick = () => byId("detail").close();
byId("legend").append(...STAGES.map(stage => coloured(make("span", "key", stage), stage)));
