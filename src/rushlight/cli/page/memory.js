// The memory plan: instructions run to the right, addresses upwards, and each tensor is a block.

const SIDE = 1000;
const SHORTEST_DRAG = 8;

/** The bytes in use at each instruction. */
function bytesInUse(blocks, length) {
  const changes = new Array(length + 1).fill(0);
  for (const { first, last, size } of blocks) {
    changes[first] += size;
    changes[last + 1] -= size;
  }
  let total = 0;
  return changes.slice(0, length).map((change) => (total += change));
}

function ticks(kind, low, high, text) {
  const values = [0, 0.25, 0.5, 0.75, 1].map((share) => text(low + share * (high - low)));
  return element("div", { class: `axis ${kind}` }, values.map((each) => element("span", {}, each)));
}

function arenaChart(method, arena, onBlock) {
  const blocks = method.blocks.filter((block) => block.arena === arena);
  const whole = { left: 0, right: method.length + 1, bottom: 0, top: method.arenas[arena] };
  const inUse = bytesInUse(blocks, whole.right);
  const chart = element("div", { class: "chart" });
  const draw = (view) => {
    const x = (time) => (SIDE * (time - view.left)) / (view.right - view.left);
    const y = (offset) => (SIDE * (view.top - offset)) / (view.top - view.bottom);
    for (const block of blocks) {
      const step = method.steps[block.step];
      const owner = step ? `${shortName(step)} ${step.module}` : "state";
      const title = `${owner}\n${block.text}, ${sizeText(block.size)}`;
      const [left, top] = [x(block.first), y(block.offset + block.size)];
      const fill = step ? colourOf(shortName(step)) : "#9ca3af";
      block.shape ??= figure("rect", { fill }, figure("title", {}, title));
      const size = { width: x(block.last + 1) - left, height: y(block.offset) - top };
      filled(block.shape, { x: left, y: top, ...size }, []).onclick = () => step && onBlock(step);
    }
    const line = inUse.map((bytes, time) => `V${y(bytes)}H${x(time + 1)}`).join("");
    const band = figure("rect", { class: "band" });
    const plan = figure(
      "svg",
      { class: "plan", viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" },
      blocks.map((block) => block.shape),
      figure("path", { d: `M${x(0)} ${y(inUse[0])}${line}` }),
      band,
    );
    zoomByDragging(plan, band, (left, right, top, bottom) => {
      const time = (share) => view.left + share * (view.right - view.left);
      const offset = (share) => view.top - share * (view.top - view.bottom);
      draw({ left: time(left), right: time(right), top: offset(top), bottom: offset(bottom) });
    });
    plan.ondblclick = () => draw(whole);
    const times = ticks("time", view.left, view.right, (time) => `${Math.round(time)}`);
    replace(chart, ticks("bytes", view.bottom, view.top, sizeText), plan, times);
  };
  draw(whole);
  const peak = most(inUse, (bytes) => bytes);
  const state = sum(blocks, (block) => (block.step === null ? block.size : 0));
  const caption =
    `Arena ${arena} has ${sizeText(whole.top)}. The line is the bytes in use, at most ` +
    `${sizeText(peak)} at instruction ${inUse.indexOf(peak)}.` +
    (state ? ` The grey blocks are state, ${sizeText(state)}.` : "");
  return [element("div", { class: "faint" }, caption), chart];
}

/** `zoom` gets the dragged rectangle's sides, as shares of the chart's. */
function zoomByDragging(plan, band, zoom) {
  let start;
  const sides = (event) => {
    const box = plan.getBoundingClientRect();
    const ordered = (key, origin, size) =>
      [start, event].map((each) => (each[key] - origin) / size).sort((a, b) => a - b);
    return [...ordered("clientX", box.x, box.width), ...ordered("clientY", box.y, box.height)];
  };
  const stop = () => {
    start = null;
    band.removeAttribute("width");
  };
  plan.onpointerdown = (event) => (start = event);
  plan.onpointerleave = stop;
  plan.onpointermove = (event) => {
    if (!start) return;
    const [x, right, y, bottom] = sides(event).map((share) => share * SIDE);
    filled(band, { x, y, width: right - x, height: bottom - y }, []);
  };
  plan.onpointerup = (event) => {
    const moved = (key) => Math.abs(event[key] - start[key]) >= SHORTEST_DRAG;
    if (start && moved("clientX") && moved("clientY")) zoom(...sides(event));
    stop();
  };
}

function showMemory(method, onBlock) {
  const arenas = [...new Set(method.blocks.map((block) => block.arena))].sort((a, b) => a - b);
  byId("memory").parentElement.hidden = !arenas.length;
  replace(byId("memory"), arenas.flatMap((arena) => arenaChart(method, arena, onBlock)));
}

function markBlocks(method, steps) {
  const chosen = new Set(steps);
  for (const { shape, step } of method.blocks) {
    shape.classList.toggle("chosen", chosen.has(method.steps[step]));
  }
}
