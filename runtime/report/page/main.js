// The views that are tables, and moving among all of them.

const place = { module: (row) => row.module, source: (row) => shortSource(row.source) };

function planView(report) {
  const tensor = { type: (row) => `${row.dtype}[${row.shape.join(", ")}]` };
  const port = { name: (row) => row.name, ...tensor, "batch axis": (row) => `${row.batch_axis ?? "none"}` };
  const weights = report.states.filter((state) => ["parameter", "buffer"].includes(state.kind));
  const notes = (row) => [row.kind === "parameter" && !row.trainable ? "frozen parameter" : row.kind, row.sharded ? ", sharded" : ""];
  return [
    heading("Recipe"), element("pre", {}, report.recipe),
    heading("Inputs"), table(report.inputs, port),
    heading("Outputs"), table(report.outputs, port),
    heading("Sizes"), table(report.sizes, { name: (row) => row.name, meaning: (row) => row.meaning }),
    heading("Conditions"), table(report.conditions, { condition: (row) => row.condition, reason: (row) => row.reason, ...place }),
    heading("Weights"), table(weights, { name: (row) => row.names.join(" = "), ...tensor, ">size": (row) => bytes(row.bytes), kind: notes }),
  ];
}

function collectivesView({ collectives }) {
  const most = collectives.reduce((most, row) => Math.max(most, row.bytes ?? 0), 1);
  const columns = { kind: (row) => row.kind, axis: (row) => row.axis, ">tensors": (row) => count(row.tensors), ">times": (row) => ("times" in row ? count(row.times) : ""), ">size": (row) => row.size, "": (row) => (row.bytes === null ? "" : bar(row.bytes / most)) };
  return [heading("Each bucket of a step, in order"), table(collectives, { ...columns, ...place })];
}

function kernelsView({ calls }) {
  return [heading("Each kernel and library call of a step, in order"), table(calls, { name: (row) => row.name, "ops or shapes": (row) => row.detail, ...place })];
}

function profileView({ profile, pipeline }) {
  if (!profile.length) return [element("p", {}, "Run the plan with --profile, and inspect it again with --profile and the folder of the results.")];
  const total = sum(profile.map((row) => row.seconds));
  function grouped(keys) {
    const groups = [...Map.groupBy(profile, (row) => JSON.stringify(keys.map((key) => row[key]))).values()];
    const add = (rows, key) => [key, sum(rows.map((row) => row[key]))];
    const totals = groups.map((rows) => ({ ...rows[0], ...Object.fromEntries(["seconds", "operations", "bytes"].map((key) => add(rows, key))) }));
    return totals.sort((a, b) => b.seconds - a.seconds);
  }
  const rate = (key) => (row) => (row[key] && row.seconds ? (row[key] / row.seconds / 1e9).toFixed(1) : "");
  const costs = { ">ms": (row) => (1e3 * row.seconds).toFixed(3), share: (row) => bar(row.seconds / total), ">GFLOP/s": rate("operations"), ">GB/s": rate("bytes"), kernel: (row) => row.name };
  return [
    heading(`A step takes ${(1e3 * total).toFixed(2)} ms on the first device${pipeline ? " of each stage, added up" : ""}`), table(grouped(["name"]), costs),
    heading("By module and line"), table(grouped(["name", "module", "source"]), { ...costs, ...place }),
  ];
}

const report = JSON.parse(document.getElementById("report-data").textContent);
const views = new Map(Object.entries({ graph: graphView, passes: passesView, memory: memoryView, mesh: meshView, collectives: collectivesView, kernels: kernelsView, profile: profileView, plan: planView }));
const drawn = new Map();

function showView() {
  const name = views.has(location.hash.slice(1)) ? location.hash.slice(1) : "graph";
  if (!drawn.has(name)) drawn.set(name, element("section", {}, ...views.get(name)(report)));
  document.querySelector("main").replaceChildren(drawn.get(name));
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
}

document.title = document.querySelector("h1").textContent = JSON.parse(document.getElementById("title-data").textContent);
document.querySelector("header p").textContent = `${report.training ? "Training" : "Evaluation"} plan for ${report.backend} (${report.target}), compiled by Lockstep ${report.producer}`;
document.querySelector("nav").append(...[...views.keys()].map((name) => element("a", { href: `#${name}` }, name[0].toUpperCase() + name.slice(1))));
addEventListener("hashchange", showView);
showView();
