// Elements and units. Strings become text nodes, so that a client's request id can never be markup.
const byId = id => document.getElementById(id);
const NONE = "–";
const orNone = format => value => value == null ? NONE : format(value);
const number = orNone(n => n.toLocaleString("en", {maximumFractionDigits: n < 10 ? 1 : 0}));
const percent = orNone(part => `${Math.round(100 * part)}%`);
const duration = orNone(seconds => {
  if (seconds < 1) return `${number(1000 * seconds)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
});
const millis = orNone(ms => duration(ms / 1000));
const clock = seconds => new Date(1000 * seconds).toLocaleTimeString([], {hourCycle: "h23"});
const plural = (count, noun) => `${number(count)} ${noun}${count == 1 ? "" : "s"}`;

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), {className});
  element.append(...children.filter(child => child != null && child !== false));
  return element;
}

function coloured(element, stage, share) {
  element.style.setProperty("--stage", `var(--${stage})`);
  if (share !== undefined) element.style.width = `${100 * share}%`;
  return element;
}

// Each row is a list of cells, which take their heading and alignment from the table's head.
function fill(body, rows, whenEmpty) {
  const headings = [...body.parentElement.tHead.rows[0].cells];
  const drawn = rows.map(cells => make("tr", "fields", ...cells.map((content, place) => {
    const cell = make("td", headings[place].className, ...[content].flat());
    cell.dataset.name = headings[place].textContent;
    cell.classList.toggle("is-empty", content === NONE);
    return cell;
  })));
  const note = make("tr", "", Object.assign(make("td", "dim", whenEmpty), {colSpan: headings.length}));
  redraw(body, drawn.length ? drawn : [note]);
}

let isPressing = false;
addEventListener("pointerdown", () => { isPressing = true; });
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => { isPressing = false; });

// Redrawing would drop text that is being copied, a click that has begun, or the keyboard's place.
function redraw(parent, children) {
  const selection = getSelection();
  const isCopying = !selection.isCollapsed && parent.contains(selection.anchorNode);
  const isBrowsing = parent.querySelector(":focus-visible") != null || (parent.id == "requests" && byId("detail").open);
  parent.classList.toggle("is-paused", isCopying || isBrowsing);
  if (!(isCopying || isBrowsing || (isPressing && parent.id == "requests"))) parent.replaceChildren(...children);
}

async function ask(query) {
  // From the origin, since `fetch` refuses a URL that holds the password.
  const url = `${location.origin}${location.pathname}?${new URLSearchParams(query)}`;
  const reply = await fetch(url, {signal: AbortSignal.timeout(5000)});
  if (!reply.ok) throw new Error(`the proxy answered ${reply.status}`);
  return reply.json();
}
