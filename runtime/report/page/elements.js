// Building blocks. Everything that comes from the plan enters the page as a text node.
"use strict";

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const faint = (text) => element("span", { className: "faint" }, text);
const heading = (text) => element("h2", {}, text);
const count = (number) => number.toLocaleString("en");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const shortSource = (source) => element("span", { title: source }, source.split("/").pop());
const bar = (share) => element("div", { className: "bar", style: `width: ${Math.max(1, 120 * share)}px` });

// The largest unit that the number reaches.
function byteUnit(number) {
  const names = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(names.length - 1, Math.floor(Math.log2(Math.max(1, number)) / 10));
  return { name: names[power], size: 1024 ** power };
}

function bytes(number) {
  const { name, size } = byteUnit(number);
  return `${(number / size).toFixed(size > 1 ? 1 : 0)} ${name}`;
}

// `columns` maps headings to functions of a row. A heading that starts with ">" aligns to the right.
// A long table grows on request, or as far as its `reveal` is asked to.
function table(rows, columns) {
  if (!rows.length) return element("p", {}, faint("none"));
  const page = 300;
  const align = (title) => ({ className: title.startsWith(">") ? "number" : "" });
  const titles = Object.keys(columns).map((title) => element("th", align(title), title.replace(/^>/, "")));
  const body = element("tbody");
  const more = element("button", { onclick: () => reveal(body.rows.length) });
  function reveal(index) {
    for (const row of rows.slice(body.rows.length, index + page)) {
      const cells = Object.entries(columns).map(([title, cell]) => element("td", align(title), ...[cell(row)].flat()));
      body.append(element("tr", {}, ...cells));
    }
    more.textContent = `Show more of the other ${count(rows.length - body.rows.length)}`;
    more.hidden = body.rows.length === rows.length;
    return body.rows[index];
  }
  reveal(0);
  return element("div", { reveal }, element("table", {}, element("thead", {}, element("tr", {}, ...titles)), body), more);
}
