// The figures and tables, and the controls that tie the parts together.

const program = JSON.parse(byId("program").textContent);

function table(title, rows) {
  const cells = (row) => element("tr", {}, row.map((cell) => element("td", {}, `${cell}`)));
  const parts = [element("h2", {}, title), element("table", {}, rows.map(cells))];
  return rows.length ? [element("section", {}, parts)] : [];
}

function showFigures(method) {
  const calls = (counts) => sum(counts, ([, count]) => count).toLocaleString("en");
  const { file, weights, delegates, named_data, external_weights } = program.bytes;
  const figures = {
    File: sizeText(file),
    Weights: weights && sizeText(weights),
    "Delegates' data": delegates + named_data && sizeText(delegates + named_data),
    "External weights": external_weights && sizeText(external_weights),
    "Operator calls": calls(method.operators),
    "Delegate calls": method.delegates.length && calls(method.delegates),
    "The file's memory plan": sizeText(method.planned_bytes),
  };
  const card = ([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value));
  replace(byId("figures"), Object.entries(figures).filter(([, value]) => value).map(card));
}

function showMethod(method) {
  const reveal = (step) => {
    graph.reveal((node) => node.step === step);
    byId("explorer").scrollIntoView({ block: "nearest" });
  };
  showFigures(method);
  showSizes(method.order.map((number) => method.steps[number]), reveal);
  showMemory(method, reveal);
  const graph = new Graph(method, (steps) => markBlocks(method, steps));
  byId("graph").onkeydown = (event) => graph.press(event);
  byId("collapse").onclick = () => graph.collapse();
  byId("find").onkeydown = ({ key, target }) => {
    const wanted = target.value.toLowerCase();
    const matches = ({ step, path }) =>
      (step ? `${step.module} ${step.name}` : path).toLowerCase().includes(wanted);
    target.setCustomValidity(key === "Enter" && !graph.reveal(matches) ? "Not found" : "");
  };
  replace(
    byId("tables"),
    table("Delegation", method.delegation.map((line) => [line])),
    table("Calls", [...method.delegates, ...method.operators]),
    table("Properties", program.properties),
  );
}

document.title = byId("title").textContent = program.file;
replace(byId("method"), program.methods.map(({ name }) => element("option", {}, name)));
byId("methods").hidden = program.methods.length < 2;
const longest = most(program.methods, (method) => method.length);
byId("method").selectedIndex = program.methods.findIndex((method) => method.length === longest);
byId("method").onchange = () => showMethod(program.methods[byId("method").selectedIndex]);
if (program.methods.length) byId("method").onchange();
