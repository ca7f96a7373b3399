"use strict";
// Small parts that know nothing about crawls. Text reaches the page only through `append`, so it stays text.

const $ = selector => document.querySelector(selector);
const all = selector => [...document.querySelectorAll(selector)];
const number = value => value.toLocaleString("en");
const plural = (count, noun) => `${number(count)} ${noun}${count == 1 ? "" : "s"}`;

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(child => child || child === 0));
  return node;
}

const button = (text, onclick, properties) => make("button", {type: "button", onclick, ...properties}, text);

function say(text, isError = false) {
  $("#message").textContent = text;
  $("#message").classList.toggle("error", isError);
}

function fillSelect(select, names, first) {
  const chosen = select.value;
  select.replaceChildren(...(first ? [new Option(first, "")] : []));
  for (const name of names) select.add(new Option(name, name));
  if (names.includes(chosen)) select.value = chosen;
}

const FORMATS = {
  share: value => `${(100 * value).toFixed(1)}%`,
  points: value => `${value > 0 ? "+" : ""}${(100 * value).toFixed(1)}`,
};

// A table that sorts, and that shows a page at a time with a search box, which keeps 5,000 classes quick.
// With `onPick`, the first cell of each row is a button.
function drawTable(place, {columns, rows, formats = {}}, onPick, pageSize = 15) {
  const isText = columns.map((_, at) => !rows.some(row => typeof row[at] == "number"));
  const search = make("input", {type: "search", placeholder: "Search", ariaLabel: "Search", oninput: () => show(0)});
  const previous = button("Previous", () => show(page - 1)),
    next = button("Next", () => show(page + 1));
  const range = make("span", {className: "note"}),
    body = make("div", {className: "scroll"});
  let page = 0,
    sortedBy = null,
    direction = 1;

  function sortBy(at) {
    direction = at == sortedBy ? -direction : isText[at] ? 1 : -1;
    sortedBy = at;
    const compare = (a, b) => (isText[at] ? a.localeCompare(b) : a - b);
    rows = rows.toSorted(({[at]: a}, {[at]: b}) =>
      a === null || b === null ? (a === null) - (b === null) : direction * compare(a, b),
    );
    show(0);
  }

  function heading(name, at) {
    const ariaSort = at != sortedBy ? null : direction > 0 ? "ascending" : "descending";
    return make(
      "th",
      {className: isText[at] ? "text" : "", ariaSort},
      button(name, () => sortBy(at)),
    );
  }

  function cell(row, at) {
    const value = row[at],
      format = FORMATS[formats[columns[at]]] ?? (isText[at] ? String : number);
    const content = value === null ? "" : format(value);
    const shown = onPick && !at ? button(content, () => onPick(row), {className: "link"}) : content;
    return make("td", {className: isText[at] ? "text" : ""}, shown);
  }

  function show(wanted) {
    page = wanted;
    const typed = search.value.trim().toLowerCase(),
      first = page * pageSize;
    const found = rows.filter(
      row => !typed || row.some((value, at) => isText[at] && value?.toLowerCase().includes(typed)),
    );
    const some = found.slice(first, first + pageSize);
    previous.disabled = !page;
    next.disabled = first + pageSize >= found.length;
    range.textContent = some.length ? `${first + 1} to ${first + some.length} of ${number(found.length)}` : "";
    const lines = some.map(row => make("tr", {}, ...row.map((_, at) => cell(row, at))));
    const table = make("table", {}, make("tr", {}, ...columns.map(heading)), ...lines);
    body.replaceChildren(some.length ? table : make("p", {className: "note"}, "None."));
  }

  const bar = make("div", {className: "bar", hidden: rows.length <= pageSize}, search, previous, next, range);
  place.replaceChildren(bar, body);
  show(0);
}

// Resolves to one of `names`, or to nothing. What is typed only narrows the list, so no mistyped name can come back.
function pickName(names) {
  const dialog = $("#picker"),
    input = dialog.querySelector("input"),
    list = dialog.querySelector("div");
  return new Promise(resolve => {
    let found, marked;
    function choose(name) {
      resolve(name);
      dialog.close();
    }
    function mark(place) {
      marked = Math.max(0, Math.min(place, found.length - 1));
      list.querySelectorAll("button").forEach((one, at) => (one.ariaPressed = at == marked));
      list.children[marked].scrollIntoView({block: "nearest"});
    }
    input.oninput = () => {
      const typed = input.value.trim().toLowerCase();
      const distance = name => (name.toLowerCase() == typed ? 0 : name.toLowerCase().startsWith(typed) ? 1 : 2);
      found = names.filter(name => name.toLowerCase().includes(typed));
      found = found.sort((a, b) => distance(a) - distance(b)).slice(0, 200);
      list.replaceChildren(...found.map(name => button(name, () => choose(name))));
      if (!found.length) list.append(make("p", {className: "note"}, "There is no such class."));
      mark(0);
    };
    input.onkeydown = event => {
      const step = {ArrowDown: 1, ArrowUp: -1}[event.key];
      if (step) mark(marked + step);
    };
    input.form.onsubmit = event => {
      event.preventDefault();
      if (found.length) choose(found[marked]);
    };
    dialog.onclose = () => dialog.open || resolve();
    input.value = "";
    dialog.showModal();
    input.oninput();
  });
}
