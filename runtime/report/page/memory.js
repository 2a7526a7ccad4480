// Each device's peak, and the fullest device's memory through a step.

// Round numbers from 0 up to the first that reaches `most`, in at most `intervals` equal steps.
function roundTicks(most, intervals) {
  const power = 10 ** Math.floor(Math.log10(most / intervals));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * intervals >= most);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => index * step);
}

// `side` is the edge of the plot from which a tick's share of the axis is measured.
function axis(className, side, ticks) {
  return element("div", { className }, ...ticks.map(({ share, label }) => element("span", { className: "tick", style: `${side}: ${100 * share}%` }, label)));
}

function memoryChart({ timeline, kinds }) {
  const colours = ["#4477aa", "#ee6677", "#aa3377", "#66ccee", "#ccbb44"];
  // Each column shows the fullest of its moments, so the peak is never lost.
  const each = Math.ceil(timeline.length / 1200);
  const moments = [];
  timeline.forEach((moment, index) => {
    const column = Math.floor(index / each);
    if (!moments[column] || sum(moment.by_kind) > sum(moments[column].by_kind)) moments[column] = moment;
  });
  const peak = Math.max(1, ...moments.map((moment) => sum(moment.by_kind)));

  const unit = byteUnit(peak);
  const levels = roundTicks(peak / unit.size, 6);
  const top = levels.at(-1) * unit.size;
  const yTicks = levels.map((level) => ({ share: level / levels.at(-1), label: `${count(level)} ${unit.name}` }));
  const allocations = roundTicks(Math.max(10, timeline.length), 10).filter((index) => index <= timeline.length);
  const xTicks = allocations.map((index) => ({ share: index / (each * moments.length), label: count(index) }));

  function shape(tag, attributes) {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  }
  const chart = shape("svg", { viewBox: `0 0 ${moments.length} 1000`, preserveAspectRatio: "none", role: "img", "aria-label": "Memory through a step" });
  // What lasts lies at the bottom.
  const order = ["weights", "optimizer", "gradients", "activations", "workspace"].map((kind) => kinds.indexOf(kind));
  order.forEach((kind, layer) => {
    const steps = moments.map(({ by_kind }) => `V${1000 - (1000 * sum(order.slice(0, layer + 1).map((below) => by_kind[below]))) / top}h1`);
    chart.prepend(shape("path", { d: `M0,1000${steps.join("")}V1000Z`, fill: colours[kind] }));
  });
  for (const { share } of yTicks) chart.prepend(shape("line", { x1: 0, x2: moments.length, y1: 1000 * (1 - share), y2: 1000 * (1 - share) }));

  const reading = element("p");
  function read({ by_kind, module }) {
    const parts = order.flatMap((kind) => [element("span", { className: "swatch", style: `background: ${colours[kind]}` }), `${kinds[kind]} ${bytes(by_kind[kind])}`]);
    reading.replaceChildren(element("b", {}, bytes(sum(by_kind))), ...parts, " ", faint(module && `in ${module}`));
  }
  chart.onpointermove = (event) => {
    const { left, width } = chart.getBoundingClientRect();
    read(moments[Math.floor(((event.clientX - left) / width) * moments.length)] ?? moments.at(-1));
  };
  chart.onpointerleave = () => read(moments.find((moment) => sum(moment.by_kind) === peak) ?? moments[0]);
  chart.onpointerleave();
  const titles = [element("div", { className: "y-title" }, "Memory in use"), element("div", { className: "x-title" }, "Allocations since the start of the step")];
  return [element("div", { className: "chart" }, chart, axis("y-axis", "bottom", yTicks), axis("x-axis", "left", xTicks), ...titles), reading];
}

function memoryView({ memory }) {
  if (memory.missing_sizes.length) {
    const flags = memory.missing_sizes.map((name) => `--size ${name}=N`).join(" ");
    return [element("p", {}, "Memory depends on the sizes. Inspect the plan again with ", element("code", {}, flags))];
  }
  const columns = { device: (row) => row.device, ">rows": (row) => count(row.rows), ">peak": (row) => (row.upper_bound ? "at most " : "") + bytes(row.peak), ">reserved": (row) => bytes(row.reserved) };
  memory.kinds.forEach((kind, index) => (columns[`>${kind}`] = (row) => bytes(row.by_kind[index])));
  return [heading(`Peaks${memory.given && ` with ${memory.given}`}`), table(memory.devices, columns), heading("The fullest device, allocation by allocation"), ...memoryChart(memory)];
}
