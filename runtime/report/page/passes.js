// The IR before and after each pass. A stage is unpacked when it is shown, and its lines enter the
// document as they come into sight.

// Aliases are numbered afresh in each stage, so lines are compared and shown with their locations written out.
function withoutAliases(text) {
  const locations = new Map();
  const body = text.replace(/^(#\w+) = loc\((.*)\)\n?/gm, (_, alias, location) => {
    locations.set(alias, location);
    return "";
  });
  const expand = (part) => part.replace(/#\w+/g, (alias) => (locations.has(alias) ? expand(locations.get(alias)) : alias));
  return expand(body);
}

async function linesOf(stage) {
  const packed = Uint8Array.from(atob(stage.text), (letter) => letter.charCodeAt(0));
  const text = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
  return withoutAliases(text).replace(/"(?:[^"\n]*\/)?([^"\/\n]*":\d+):0/g, '"$1').split("\n");
}

// Marks the lines that the other side has fewer of, whatever their values are called.
function marked(lines, others) {
  const essence = (line) => line.replace(/%[\w#-]+/g, "%").trim();
  const left = new Map();
  for (const key of others.map(essence)) left.set(key, (left.get(key) ?? 0) + 1);
  return lines.map((text) => {
    const key = essence(text);
    const copies = left.get(key) ?? 0;
    left.set(key, copies - 1);
    return { text, changed: copies <= 0 };
  });
}

// Long lines wrap, so their heights are unknown until they are drawn. Until then, a group of lines
// takes the room of one row for each.
function listing(title, lines, mark) {
  const groupSize = 100;
  const box = element("div", { className: "listing", tabIndex: 0 });
  const watcher = new IntersectionObserver((entries) => entries.forEach((entry) => entry.isIntersecting && fill(entry.target)), { root: box, rootMargin: "100%" });
  function fill(group) {
    watcher.unobserve(group);
    group.replaceChildren(...group.lines.map(({ text, changed }) => element("div", { className: `line ${changed ? mark : ""}` }, text)));
  }
  for (let first = 0; first < lines.length; first += groupSize) {
    const part = lines.slice(first, first + groupSize);
    const group = box.appendChild(element("div", { lines: part, style: `min-height: ${part.length}lh` }));
    if (first === 0) fill(group);
    else watcher.observe(group);
  }
  const changes = lines.filter((line) => line.changed).length;
  return element("div", {}, heading(`${title}: ${count(lines.length)} lines, ${count(changes)} ${mark}`), box);
}

function passesView() {
  const stages = JSON.parse(document.getElementById("stage-data").textContent);
  if (stages.length < 2) return [element("p", {}, "The passes need the compiler.")];
  const choice = element("select", { ariaLabel: "Pass" }, ...stages.slice(1).map(({ name }) => element("option", {}, name)));
  const filter = element("input", { type: "search", placeholder: "Only lines with", ariaLabel: "Only lines with" });
  const onlyChanges = element("input", { type: "checkbox" });
  const panes = element("div", { className: "panes" });
  let sides = [[], []];

  function draw() {
    const [before, after] = sides.map((lines) => lines.filter((line) => line.text.includes(filter.value) && (line.changed || !onlyChanges.checked)));
    panes.replaceChildren(listing("Before", before, "removed"), listing(`After ${choice.value}`, after, "added"));
  }
  choice.onchange = async () => {
    const index = choice.selectedIndex;
    const [before, after] = await Promise.all(stages.slice(index, index + 2).map(linesOf));
    if (index !== choice.selectedIndex) return;
    sides = [marked(before, after), marked(after, before)];
    draw();
  };
  filter.oninput = onlyChanges.onchange = draw;
  choice.onchange();
  return [choice, filter, element("label", {}, onlyChanges, "Only changes"), panes];
}
