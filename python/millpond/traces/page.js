// The script of page.py's page. A user's text only ever goes into text nodes.

const WIDTH = 1000, HEIGHT = 360, LEFT = 85, RIGHT = 965, TOP = 25, BOTTOM = 315;
const COLUMNS = RIGHT - LEFT;
const NARROWEST = 4; // Positions in view.
const LEAST_DRAG = 5; // Columns. A shorter drag is a click.

const byId = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const whole = (number) => number.toLocaleString("en-US");

/** With ties to even, as in the parts of the page that Python wrote. */
function fixed(number, digits) {
  const places = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  const options = { ...places, roundingMode: "halfEven", useGrouping: false };
  return number.toLocaleString("en-US", options);
}

function inUnits(size) {
  for (const [unit, scale] of [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]]) {
    if (size >= scale) return `${fixed(size / scale, 2)} ${unit}`;
  }
  return `${size} B`;
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const element = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const swatch = ({ name, colour }) =>
  element("span", {}, element("i", { style: `background: ${colour}` }), name);

async function unpacked(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length).map((_, index) => characters.charCodeAt(index));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

function runningTotals(steps) {
  let total = 0;
  return Float64Array.from(steps, (step) => (total += step));
}

/** The state of the pool at each moment. Moments are numbered in order, from 0. */
class Moments {
  #data;
  #changeEnds;

  constructor(data) {
    this.#data = data;
    this.#changeEnds = runningTotals(data.changeCounts);
    this.positions = runningTotals(data.positionSteps);
    this.held = runningTotals(data.heldSteps);
    const live = runningTotals(data.changedBytes);
    this.live = this.#changeEnds.map((end) => (end > 0 ? live[end - 1] : 0));
    this.last = this.positions.length - 1;
    this.end = this.positions[this.last];
  }

  /** Calls `change(holder, bytes, blocks)` for all that leads from one moment to a later one. */
  replay(from, to, change) {
    const { changedHolders, changedBytes, changedBlocks } = this.#data;
    for (let index = this.#changeEnds[from] ?? 0; index < this.#changeEnds[to]; index++) {
      change(changedHolders[index], changedBytes[index], changedBlocks[index]);
    }
  }

  /** For each column, its highest moment and its most held; or those of the moment before it. */
  columns(start, span) {
    let next = 0;
    while (this.positions[next] < start) next++;
    return Array.from({ length: COLUMNS }, (_, column) => {
      const end = start + (span * (column + 1)) / COLUMNS;
      let moment = this.positions[next] < end ? next : Math.max(next - 1, 0);
      let held = this.held[moment];
      for (; this.positions[next] < end; next++) {
        if (this.live[next] > this.live[moment]) moment = next;
        held = Math.max(held, this.held[next]);
      }
      return { moment, held };
    });
  }
}

/** Draws a stretch of the trace, with live bytes in layers: the roles, and then the libraries. */
class Chart {
  #data;
  #moments;
  #layerOf;
  #length;
  #start = 0;
  #span;
  #columns = [];
  #marks = shape("g", {});

  constructor(data, moments) {
    this.#data = data;
    this.#moments = moments;
    const layers = data.holders.map(
      ({ origin, role }) => data.roles[role] ?? data.libraries[data.origins[origin].library],
    );
    this.layers = [...data.roles, ...data.libraries].filter((layer) => layers.includes(layer));
    this.#layerOf = layers.map((layer) => this.layers.indexOf(layer));
    this.#span = this.#length = moments.end + Math.max(1, moments.end / 100);
    this.#draw();
  }

  momentAt(column) {
    return this.#columns[clamp(Math.floor(column), 0, COLUMNS - 1)].moment;
  }

  columnOf(moment) {
    return ((this.#moments.positions[moment] - this.#start) / this.#span) * COLUMNS;
  }

  isInView(moment) {
    return this.columnOf(moment) >= 0 && this.columnOf(moment) < COLUMNS;
  }

  /** The nearest moment that a column shows on one side of this, or else simply the next. */
  beside(moment, direction) {
    const shown = this.#columns.map((column) => column.moment);
    const found =
      direction > 0 ? shown.find((one) => one > moment) : shown.findLast((one) => one < moment);
    return found ?? moment + direction;
  }

  /** Fills the view with what lies between two columns, which may be beyond its edges. */
  show(from, to) {
    const perColumn = this.#span / COLUMNS;
    const span = clamp((to - from) * perColumn, Math.min(NARROWEST, this.#length), this.#length);
    const middle = this.#start + ((from + to) / 2) * perColumn;
    this.#start = clamp(middle - span / 2, 0, this.#length - span);
    this.#span = span;
    this.#draw();
  }

  showAll() {
    [this.#start, this.#span] = [0, this.#length];
    this.#draw();
  }

  /** Keeps a column where it is. */
  zoom(factor, column) {
    const scale = Math.max(1 / factor, Math.min(NARROWEST / this.#span, 1));
    this.show(column * (1 - scale), column + (COLUMNS - column) * scale);
  }

  centre(moment) {
    this.show(this.columnOf(moment) - COLUMNS / 2, this.columnOf(moment) + COLUMNS / 2);
  }

  markMoment(moment) {
    const x = LEFT + clamp(this.columnOf(moment), 0, COLUMNS);
    const d = `M${x} ${TOP}V${BOTTOM}l5 7h-10l5 -7`;
    const isShown = this.isInView(moment) || moment === this.momentAt(0);
    this.#marks.replaceChildren(isShown ? shape("path", { class: "chosen", d }) : "");
  }

  markDrag(from, to) {
    const d = `M${LEFT + from} ${TOP}H${LEFT + to}V${BOTTOM}H${LEFT + from}Z`;
    this.#marks.replaceChildren(shape("path", { class: "dragged", d }));
  }

  #draw() {
    this.#columns = this.#moments.columns(this.#start, this.#span);
    const tops = this.#tops();
    const held = this.#columns.map((column) => column.held);
    const ceiling = Math.max(4, ...held, ...(tops.at(-1) ?? []));
    const y = (size) => (BOTTOM - ((BOTTOM - TOP) * size) / ceiling).toFixed(1);
    const outline = (sizes) =>
      sizes
        .map((size, at) => (size === sizes[at - 1] ? "" : `H${LEFT + at}V${y(size)}`))
        .join("") + `H${RIGHT}`;
    const areas = this.layers.map(({ name, colour }, layer) => {
      const d = `M${LEFT} ${BOTTOM}${outline(tops[layer])}V${BOTTOM}Z`;
      return shape("path", { class: "live", fill: colour, d }, shape("title", {}, name));
    });
    const parts = [
      ...this.#axes(ceiling, y),
      ...areas.reverse(),
      shape("path", { class: "held", d: `M${LEFT} ${BOTTOM}${outline(held)}` }),
      ...this.#data.failures.flatMap((moment) => this.#rule(moment, "failure", "")),
      ...this.#rule(this.#data.peak, "peak", "peak"),
      this.#marks,
    ];
    // The element stays, so that the pointer's events keep their target.
    byId("chart").firstElementChild.replaceChildren(...parts);
  }

  /** For each layer and column, the bytes of that layer and those under it. */
  #tops() {
    const bytes = this.layers.map(() => 0);
    const tops = this.layers.map(() => []);
    let reached = -1;
    for (const { moment } of this.#columns) {
      this.#moments.replay(reached, moment, (holder, size) => {
        bytes[this.#layerOf[holder]] += size;
      });
      reached = moment;
      runningTotals(bytes).forEach((top, layer) => tops[layer].push(top));
    }
    return tops;
  }

  *#axes(ceiling, y) {
    const sizeStep = Math.max(1, 2 ** Math.ceil(Math.log2(ceiling / 6)));
    for (let size = 0; size <= ceiling; size += sizeStep) {
      yield shape("path", { class: "grid", d: `M${LEFT} ${y(size)}H${RIGHT}` });
      yield Chart.#text(LEFT - 8, Number(y(size)) + 4, "end", inUnits(size));
    }
    const least = Math.max(1, this.#span / 7);
    const power = Math.floor(Math.log10(least));
    const step = [1, 2, 5, 10].map((digit) => digit * 10 ** power).find((one) => one >= least);
    const first = Math.ceil(this.#start / step) * step;
    for (let tick = 0; tick < 8 && first + tick * step <= this.#start + this.#span; tick++) {
      const position = first + tick * step;
      const isTimed = this.#data.unit === "seconds";
      const label = isTimed ? (position / 1e9).toFixed(Math.max(9 - power, 0)) : whole(position);
      const x = LEFT + ((position - this.#start) / this.#span) * COLUMNS;
      yield Chart.#text(x, BOTTOM + 22, "middle", label, { class: "tick" });
    }
    yield Chart.#text((LEFT + RIGHT) / 2, HEIGHT - 4, "middle", this.#data.unit);
  }

  #rule(moment, kind, label) {
    if (!this.isInView(moment)) return [];
    const x = LEFT + this.columnOf(moment);
    const line = shape("path", { class: kind, d: `M${x} ${TOP - 6}V${BOTTOM}` });
    return [line, Chart.#text(x, TOP - 10, "middle", label)];
  }

  static #text(x, y, anchor, text, more = {}) {
    return shape("text", { x, y, "text-anchor": anchor, ...more }, text);
  }
}

function table(id, heads, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return element("table", { id }, element("thead", {}, row("th", heads)), body);
}

/** The largest groups, and then the sum of the others. `amounts` starts with the bytes. */
function ranked(groups, most) {
  const sorted = [...groups].sort(([, one], [, other]) => other[0] - one[0]);
  const others = sorted.splice(most).map(([, amounts]) => amounts);
  if (others.length === 0) return sorted;
  return [...sorted, [null, others[0].map((_, index) => sum(others.map((one) => one[index])))]];
}

function addTo(groups, key, amounts) {
  groups.set(key, amounts.map((amount, index) => amount + (groups.get(key)?.[index] ?? 0)));
}

const share = (size, total) => `${fixed((size / Math.max(total, 1)) * 100, 1)}%`;

function holdersTable(data, holdings, live) {
  const groups = new Map();
  for (const { origin, bytes, blocks } of holdings) addTo(groups, origin, [bytes, blocks]);
  const rows = ranked(groups, data.mostRows).map(([origin, [bytes, blocks]]) => {
    const amounts = [inUnits(bytes), share(bytes, live), whole(blocks)];
    if (origin === null) return [...amounts, "", "all the others"];
    const { library, summary, stack } = data.origins[origin];
    const frames = element("pre", {}, stack.map((frame) => data.frames[frame]).join("\n"));
    const details = element("details", {}, element("summary", {}, summary), frames);
    return [...amounts, swatch(data.libraries[library]), stack.length > 0 ? details : summary];
  });
  return table("holders", ["Bytes", "Share", "Blocks", "Library", "Which"], rows);
}

function roleTables(data, holdings, live) {
  const totals = [...data.roles.map(() => 0), 0];
  const modules = new Map();
  for (const { origin, role, module, bytes } of holdings) {
    if (role < data.roles.length) {
      addTo(modules, module, [bytes, ...data.roles.map((_, one) => (one === role ? bytes : 0))]);
    } else if (data.libraries[data.origins[origin].library].name !== "torch") {
      continue;
    }
    totals[role] += bytes;
  }
  const names = data.roles.map(({ name }) => name[0].toUpperCase() + name.slice(1));
  const byRole = totals.map((bytes, role) => {
    const name = data.roles[role] ? swatch(data.roles[role]) : data.rest;
    return [inUnits(bytes), share(bytes, live), name];
  });
  const byModule = ranked(modules, data.mostRows / 2).map(([module, [, ...sizes]]) => [
    ...sizes.map(inUnits),
    module === null ? "all the others" : module || "not known",
  ]);
  return [
    table("roles", ["Bytes", "Share", "In PyTorch"], byRole),
    byModule.length > 0 ? table("modules", [...names, "Module"], byModule) : "",
  ];
}

function describe(data, moments, moment) {
  const holdings = data.holders.map((holder) => ({ ...holder, bytes: 0, blocks: 0 }));
  moments.replay(-1, moment, (holder, bytes, blocks) => {
    holdings[holder].bytes += bytes;
    holdings[holder].blocks += blocks;
  });
  const present = holdings.filter(({ blocks }) => blocks > 0);
  const [position, live] = [moments.positions[moment], moments.live[moment]];
  const time =
    data.unit === "seconds"
      ? `${(position / 1e9).toFixed(6)} s`
      : `${data.unit.slice(0, -1)} ${whole(position)}`;
  let when = `at ${time}`;
  if (moment === data.peak) when = `at the peak, ${when}`;
  if (data.failures.includes(moment)) when = `when a request failed, ${when}`;
  const totals = `${inUnits(live)} live, ${inUnits(moments.held[moment])} held`;

  byId("when").textContent = `Who held what ${when}`;
  byId("totals").textContent = totals;
  byId("holders").replaceWith(holdersTable(data, present, live));
  if (data.holders.some(({ role }) => role < data.roles.length)) {
    byId("split").replaceChildren(...roleTables(data, present, live));
  }
  filled(byId("chart"), { "aria-valuenow": moment, "aria-valuetext": `${totals} ${when}` }, []);
}

function bindPointer(chart, choose, refresh) {
  const area = byId("chart");
  const columnAt = ({ clientX }) => {
    const { left, width } = area.getBoundingClientRect();
    return clamp(((clientX - left) / width) * WIDTH - LEFT, 0, COLUMNS);
  };
  let pressed = null;
  const dragged = (event) => [pressed, columnAt(event)].sort((one, other) => one - other);
  area.onpointerdown = (event) => {
    if (event.button !== 0) return;
    pressed = columnAt(event);
    area.setPointerCapture(event.pointerId);
  };
  area.onpointermove = (event) => {
    if (pressed !== null) chart.markDrag(...dragged(event));
  };
  area.onpointerup = (event) => {
    if (pressed === null) return;
    const [from, to] = dragged(event);
    if (to - from < LEAST_DRAG) choose(chart.momentAt(pressed));
    else chart.show(from, to);
  };
  area.onlostpointercapture = () => {
    pressed = null;
    refresh();
  };
  area.onwheel = (event) => {
    event.preventDefault();
    const { deltaX, deltaY } = event;
    if (Math.abs(deltaX) > Math.abs(deltaY)) chart.show(deltaX, COLUMNS + deltaX);
    else chart.zoom(2 ** clamp(-deltaY / 200, -1, 1), columnAt(event));
    refresh();
  };
}

function start(data) {
  const moments = new Moments(data);
  const chart = new Chart(data, moments);
  let chosen;
  const refresh = () => chart.markMoment(chosen);
  const choose = (moment) => {
    chosen = clamp(moment, 0, moments.last);
    describe(data, moments, chosen);
  };
  const goTo = (moment) => {
    choose(moment);
    if (!chart.isInView(chosen)) chart.centre(chosen);
  };
  const zoom = (factor) =>
    chart.zoom(factor, chart.isInView(chosen) ? chart.columnOf(chosen) : COLUMNS / 2);
  const move = (direction) => (event) =>
    goTo(event.shiftKey ? chosen + direction : chart.beside(chosen, direction));
  const leap = (direction) => () => {
    const moment = chart.momentAt(chart.columnOf(chosen) + (direction * COLUMNS) / 10);
    goTo((moment - chosen) * direction > 0 ? moment : chosen + direction);
  };

  const buttons = {
    "zoom-in": () => zoom(2),
    "zoom-out": () => zoom(1 / 2),
    whole: () => chart.showAll(),
    "to-peak": () => goTo(data.peak),
    "to-failure": () => goTo(data.failures.find((moment) => moment > chosen) ?? data.failures[0]),
  };
  const keys = {
    "+": buttons["zoom-in"],
    "=": buttons["zoom-in"],
    "-": buttons["zoom-out"],
    0: buttons.whole,
    p: buttons["to-peak"],
    arrowleft: move(-1),
    arrowright: move(1),
    pageup: leap(-1),
    pagedown: leap(1),
    home: () => goTo(0),
    end: () => goTo(moments.last),
  };
  for (const [id, action] of Object.entries(buttons)) {
    byId(id).onclick = () => {
      action();
      refresh();
    };
  }
  byId("chart").onkeydown = (event) => {
    const action = keys[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action(event);
    refresh();
  };
  bindPointer(chart, choose, refresh);

  const slider = { role: "slider", tabindex: 0, "aria-valuemin": 0, "aria-valuemax": moments.last };
  filled(byId("chart"), { ...slider, "aria-label": "Moment", "aria-describedby": "help" }, []);
  byId("legend").append(...chart.layers.map(swatch));
  byId("to-failure").hidden = data.failures.length === 0;
  byId("controls").hidden = false;
  choose(data.peak);
  refresh();
}

const data = await unpacked(byId("data").content.textContent);
if (data.positionSteps.length > 0) start(data);
