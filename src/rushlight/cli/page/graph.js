// The graph: a row for each step or closed module, joined by lanes as a history of commits is.

const ROW = 26;
const WIDEST_GUTTER = 220;
const FIRST_ROWS = 48;
const LANE_COLOURS = ["#d97706", "#2f80ed", "#16a34a", "#a855f7", "#e11d48", "#0891b2"];

const shortName = (step) =>
  step.kind === "operator" ? step.name.replace(/^\w+::/, "").replace(/\..*/, "") : step.name;

const positionOf = (step) =>
  step && !["input", "output"].includes(step.kind) ? `#${step.position}` : "";

/** Neighbouring steps of one module form a group, and a group that only wraps another is merged. */
function grouped(steps) {
  const root = { name: "", path: "", children: [], open: true };
  for (const step of steps) {
    let group = root;
    for (const name of step.module ? step.module.split(".", 64) : []) {
      if (!group.children.at(-1)?.children || group.children.at(-1).name !== name) {
        const path = group.path ? `${group.path}.${name}` : name;
        group.children.push({ name, path, children: [] });
      }
      group = group.children.at(-1);
    }
    group.children.push({ step, name: shortName(step), steps: [step] });
  }
  const finished = (group) => {
    if (group.step) return group;
    group.children = group.children.map(finished);
    const [only] = group.children;
    if (group !== root && group.children.length === 1) {
      const key = only.step ? "place" : "name";
      only[key] = only[key] ? `${group.name}.${only[key]}` : group.name;
      return only;
    }
    group.steps = group.children.flatMap((child) => child.steps);
    for (const child of group.children) child.parent = group;
    return group;
  };
  return finished(root);
}

class Graph {
  constructor(method, onChoice) {
    Object.assign(this, { all: method.steps, onChoice });
    this.root = grouped(method.order.map((number) => method.steps[number]));
    this.weights = sum(this.all, (step) => step.weight_bytes);
    this.collapse();
  }

  /** Open the largest modules for as long as the rows stay few. */
  collapse() {
    for (const node of this.nodes(this.root, true)) node.open = false;
    for (;;) {
      const rows = this.nodes(this.root);
      const closed = rows.filter((node) => node.children && !node.open);
      const [largest] = closed.sort((a, b) => b.steps.length - a.steps.length);
      const dominates = largest && largest.steps.length > this.all.length / 2;
      const peers = dominates ? [largest] : closed;
      const fits = rows.length + sum(peers, (node) => node.children.length) <= FIRST_ROWS;
      if (!largest || !(fits || dominates)) break;
      for (const node of peers) node.open = true;
    }
    this.choose(this.root);
  }

  nodes(group, closedToo = false) {
    return group.children.flatMap((node) =>
      node.children && (node.open || closedToo) ? [node, ...this.nodes(node, closedToo)] : [node],
    );
  }

  /** Choose the next node that passes the test, and say whether there is one. */
  reveal(test) {
    const nodes = this.nodes(this.root, true);
    const next = nodes.indexOf(this.chosen) + 1;
    const found = [...nodes.slice(next), ...nodes.slice(0, next)].find(test);
    if (!found) return false;
    for (let group = found.parent; group; group = group.parent) group.open = true;
    this.choose(found);
    byId("graph").scrollTop = (this.rows.indexOf(found) - 4) * ROW;
    return true;
  }

  /** The arrow keys move, open and close. */
  press(event) {
    const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const open = { ArrowLeft: false, ArrowRight: true }[event.key];
    if (move === undefined && open === undefined) return;
    event.preventDefault();
    if (!move && this.chosen !== this.root) this.chosen.open = open && !this.chosen.step;
    this.choose(this.rows[this.rows.indexOf(this.chosen) + (move ?? 0)] ?? this.chosen);
    document.querySelector(".row.chosen")?.scrollIntoView({ block: "nearest" });
  }

  choose(node) {
    this.chosen = node;
    this.rows = this.nodes(this.root);
    const { lines, width } = this.lanes();
    const box = byId("graph");
    const { scrollTop } = box;
    replace(box, this.rows.map((each) => this.row(each, width)), lines);
    box.scrollTop = scrollTop;
    replace(byId("details"), this.details(node));
    this.onChoice(node === this.root ? [] : node.steps);
  }

  row(node, gutter) {
    let depth = 0;
    for (let group = node.parent; group !== this.root; group = group.parent) depth += 1;
    const last = node.steps.at(-1);
    const shapes = { output: last.reads, check: [] }[last.kind] ?? last.writes;
    const bytes = sum(node.steps, (step) => step.weight_bytes);
    const share = (100 * bytes) / (this.weights || 1);
    const bar = `background: linear-gradient(to left, #f59e0b55 ${share}%, transparent 0)`;
    const kind = node.step ? node.step.kind : `module${node.open ? " open" : ""}`;
    const row = element(
      "div",
      {
        class: `row ${kind}${node === this.chosen ? " chosen" : ""}`,
        style: `padding-left: ${gutter + 16 * depth}px`,
      },
      element("span", { class: "name" }, node.name),
      element("span", { class: "note" }, this.note(node)),
      element("span", { class: "position", title: "Instruction" }, positionOf(node.step)),
      element("span", { class: "shape" }, node.open ? "" : shapes.join(", ")),
      element("span", { class: "weight", style: bar }, bytes ? sizeText(bytes) : ""),
    );
    row.onclick = () => {
      node.open = !node.step && !node.open;
      this.choose(node);
    };
    return row;
  }

  note({ step, steps, place }) {
    if (step) {
      const inside = sum(Object.values(step.contents), (count) => count);
      return [place && `in ${place}`, inside && counted(inside, "operator")].filter(Boolean).join(", ");
    }
    const delegates = steps.filter((each) => each.kind === "delegate").length;
    return counted(steps.length, "step") + (delegates ? `, ${delegates} delegated` : "");
  }

  /** A row keeps its lane until the last row that reads its results. */
  lanes() {
    const rowOf = new Map();
    this.rows.forEach((node, row) => node.open || node.steps.forEach((s) => rowOf.set(s, row)));
    const lastReader = [];
    const sources = this.rows.map((node, row) => {
      const read = node.open ? [] : node.steps.flatMap((step) => step.sources);
      const others = new Set(read.map((number) => rowOf.get(this.all[number])));
      others.delete(row);
      for (const other of others) lastReader[other] = row;
      return [...others];
    });
    const busyUntil = [];
    const laneOf = this.rows.map((node, row) => {
      if (node.open) return 0;
      const free = busyUntil.findIndex((end) => end <= row);
      const lane = free < 0 ? busyUntil.length : free;
      busyUntil[lane] = lastReader[row] ?? row;
      return lane;
    });
    const pitch = Math.min(14, WIDEST_GUTTER / busyUntil.length);
    const x = (row) => 12 + laneOf[row] * pitch;
    const y = (row) => (row + 0.5) * ROW;
    const colour = (row) => LANE_COLOURS[laneOf[row] % LANE_COLOURS.length];
    const edges = sources.flatMap((others, to) =>
      others.map((from) => {
        const bend = `V${y(to) - ROW * 0.7}Q${x(from)} ${y(to)} ${x(to)} ${y(to)}`;
        return figure("path", { d: `M${x(from)} ${y(from)}${bend}`, stroke: colour(from) });
      }),
    );
    const dots = this.rows.flatMap((node, row) => {
      const dot = { cx: x(row), cy: y(row), r: node.step ? 4.5 : 6, fill: colour(row) };
      return node.open ? [] : [figure("circle", dot)];
    });
    const width = 16 + busyUntil.length * pitch;
    return { width, lines: figure("svg", { width, height: this.rows.length * ROW }, edges, dots) };
  }

  details({ step, steps, path }) {
    const work = steps.filter((each) => ["operator", "delegate"].includes(each.kind));
    const tally = new Map();
    for (const each of work) tally.set(shortName(each), (tally.get(shortName(each)) ?? 0) + 1);
    const counts = step ? Object.entries(step.contents) : [...tally];
    const bytes = sum(steps, (each) => each.weight_bytes);
    const parts = {
      Module: step?.module ? [step.module] : [],
      Instruction: positionOf(step) ? [`${step.position}`] : [],
      Reads: step?.reads ?? [],
      Writes: step?.writes ?? [],
      Weights: bytes ? [`${sizeText(bytes)}, ${((100 * bytes) / this.weights).toFixed(1)}%`] : [],
      Operators: counts.sort((a, b) => b[1] - a[1]).map(([name, count]) => `${count} × ${name}`),
    };
    const shown = Object.entries(parts).filter(([, lines]) => lines.length);
    return [
      element("strong", {}, step?.name ?? (path || "The whole method")),
      ...shown.flatMap(([title, lines]) => [
        element("h3", {}, title),
        ...lines.map((line) => element("div", {}, line)),
      ]),
    ];
  }
}
