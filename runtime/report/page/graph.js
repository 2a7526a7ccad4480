// The graph, folded by module. A module's contents are drawn when it is first opened.

function typeWithPlacement(type) {
  const [, shape, placement] = /^(.*?\])\s*(.*)$/.exec(type) ?? [type, type, ""];
  if (!placement) return [shape];
  return [shape, element("span", { className: `placement ${placement.startsWith("partial") ? "partial" : ""}` }, placement)];
}

// Every module, by path, with its own ops and the totals of all that it holds.
function moduleTree(report) {
  const modules = new Map();
  function moduleAt(path) {
    if (!modules.has(path)) {
      const parent = path ? moduleAt(path.slice(0, Math.max(0, path.lastIndexOf(".")))) : null;
      const module = { path, parent, children: [], ops: [], total: 0, bytes: 0, seconds: 0, first: Infinity };
      parent?.children.push(module);
      modules.set(path, module);
    }
    return modules.get(path);
  }
  function* around(path) {
    for (let module = moduleAt(path); module; module = module.parent) yield module;
  }
  report.graph.forEach((op, number) => {
    op.number = number;
    moduleAt(op.module).ops.push(op);
    for (const module of around(op.module)) {
      module.total += 1;
      if (op.op === "state") continue;
      module.first = Math.min(module.first, number);
      if (op.forward && op.types.length) module.result = op.types[0];
    }
  });
  for (const state of report.states.filter((state) => state.kind === "parameter")) {
    for (const module of around(state.names[0].replace(/\.?[^.]*$/, ""))) module.bytes += state.bytes;
  }
  for (const row of report.profile) {
    for (const module of around(row.module)) module.seconds += row.seconds;
  }
  return modules;
}

function graphView(report) {
  if (!report.graph.length) return [element("p", {}, "The graph needs the compiler, and a plan that was made from an archive.")];
  const modules = moduleTree(report);

  function open(module) {
    if (module.parent) open(module.parent);
    module.details.open = true;
    fill(module);
  }

  function show(module, op) {
    open(module);
    document.querySelector(".found")?.classList.remove("found");
    const target = op ? module.table.reveal(module.ops.indexOf(op)) : module.details;
    target.classList.add("found");
    target.scrollIntoView({ block: op ? "center" : "start" });
  }

  function link(number, from) {
    const op = report.graph[number];
    const outside = op.module !== from.module && op.module;
    const onclick = (event) => {
      event.preventDefault();
      show(modules.get(op.module), op);
    };
    return element("a", { href: "#graph", onclick, title: `${op.op} in ${op.module || "the top module"}` }, `%${number}${outside ? "^" : ""}`);
  }

  function fill(module) {
    if (module.table) return;
    module.table = table(module.ops, {
      value: (op) => `%${op.number}`,
      phase: (op) => (op.op === "state" ? "" : op.forward ? "forward" : op.module === "optimizer" ? "update" : "backward"),
      op: (op) => `${op.op} ${op.label}`,
      operands: (op) => op.operands.map((number) => link(number, op)),
      "shape and placement": (op) => op.types.flatMap((type) => element("div", {}, ...typeWithPlacement(type))),
      source: (op) => shortSource(op.source),
    });
    module.children.sort((a, b) => a.first - b.first || 0);
    module.details.append(...module.children.map(folded), module.ops.length ? module.table : "");
  }

  function folded(module) {
    const facts = [`${count(module.total)} ops`];
    if (module.bytes) facts.push(`${bytes(module.bytes)} of parameters`);
    if (module.seconds) facts.push(`${(1e3 * module.seconds).toFixed(2)} ms`);
    const name = element("b", {}, module.path.split(".").pop() || "model");
    const result = element("code", {}, ...typeWithPlacement(module.result ?? ""));
    const summary = element("summary", { title: module.path }, name, result, faint(facts.join(", ")));
    return (module.details = element("details", { ontoggle: () => fill(module) }, summary));
  }

  const root = folded(modules.get(""));
  for (let module = modules.get(""); module; module = module.children.length === 1 ? module.children[0] : null) open(module);
  const search = element("input", { type: "search", placeholder: "Go to a module", ariaLabel: "Go to a module" });
  search.onchange = () => {
    const found = [...modules.values()].find((module) => module.path.includes(search.value));
    if (found) show(found);
  };
  const legend = "A split tensor has its rows divided among the devices, and a partial one is the sum of theirs. Any other is whole on each. ^ marks an operand from another module.";
  return [element("p", {}, search, faint(legend)), root];
}
