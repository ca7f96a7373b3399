// The summary, the tabs and the keys. The view is kept in the address, so that reloading and Back return to it.

const FIRST_VIEW = {
  tab: "pictures",
  label: "",
  pile: "",
  order: "doubt",
  text: "",
  words: "",
  like: "",
  predicted: "",
  at: 0,
};
const GALLERY_TABS = ["pictures", "questions", "mistakes"];
const MATRIX_SIZE = 20; // classes, beyond which only the most confused are drawn
let view = {...FIRST_VIEW};

// The view

function addressOf(wanted) {
  const changed = Object.entries(wanted).filter(([name, value]) => value != FIRST_VIEW[name]);
  return `#${new URLSearchParams(changed)}`;
}

let rememberTimer;
function rememberView() {
  view.at = gallery.at;
  clearTimeout(rememberTimer); // browsers limit how often the address may change
  rememberTimer = setTimeout(() => history.replaceState(null, "", addressOf(view)), 200);
}

function go(changes) {
  return inTurn(() => {
    clearTimeout(rememberTimer);
    history.replaceState(null, "", addressOf(view));
    const kept = "tab" in changes ? FIRST_VIEW : view;
    history.pushState(null, "", addressOf({...kept, at: 0, ...changes}));
    say("");
    return showView();
  });
}

function findRows() {
  const {tab, label, pile, order, text, words, like, predicted} = view;
  if (tab == "questions") return source.call("questions");
  if (tab == "mistakes") return source.mistakes({label, predicted});
  return source.find({label, pile, order, text, words, like: like === "" ? null : Number(like)});
}

async function showView() {
  view = {...FIRST_VIEW, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1)))};
  if (!all("nav button:not([hidden])").some(tab => tab.dataset.tab == view.tab)) view = {...FIRST_VIEW};
  for (const tab of all("nav button")) tab.ariaCurrent = tab.dataset.tab == view.tab;
  for (const section of all("section")) section.hidden = !section.dataset.for.split(" ").includes(view.tab);
  $("#viewer").close();
  drawControls();
  await showRows({rows: [], total: 0});
  if (!GALLERY_TABS.includes(view.tab)) return;
  $("#range").textContent = view.words ? "Searching. The first search loads the text model…" : "Loading…";
  const found = await findRows().finally(() => ($("#range").textContent = ""));
  await showRows(found, Number(view.at) || 0);
  if (gallery.at) await moveTo(gallery.at);
}

function drawControls() {
  $("#label").value = $("#truth").value = view.label;
  $("#order").value = view.order;
  $("#order").disabled = Boolean(view.words || view.like);
  $("#search").value = view.words || view.text;
  if ($("#search").value) $("#mode").value = view.words ? "words" : "text";
  $("#mode").onchange();
  $("#alike").hidden = view.like === "";
  $("#sample").hidden = data.served;
  $("#cell").replaceChildren(
    ...(view.predicted ? [`taken for ${view.predicted} `, button("All mistakes", () => go({tab: "mistakes"}))] : []),
  );
  for (const cell of all("#matrix button")) {
    cell.ariaPressed = cell.dataset.label == view.label && cell.dataset.predicted == view.predicted;
  }
  drawPiles();
}

function drawPiles() {
  const names = {
    "": "All",
    kept: "Kept",
    relabelled: "Relabelled",
    dropped: "Dropped",
    copies: "Copies",
    decided: "Decided",
    undecided: "Undecided",
  };
  const isCounted = pile => data.served && !view.label && pile && pile != "undecided";
  $("#piles").replaceChildren(
    ...Object.entries(names).map(([pile, name]) =>
      button(isCounted(pile) ? `${name} ${number(countOf(pile))}` : name, () => go({pile}), {
        ariaPressed: pile == view.pile,
      }),
    ),
  );
}

function showLookAlikes() {
  if (canCompare(currentCard())) go({tab: "pictures", like: String(currentCard().row)});
}

// The summary, which follows the decisions

function nextStep() {
  if (!data.served) {
    return [
      "Next, check the doubtful pictures below, save your decisions, and run again with ",
      make("code", {}, "--overrules overrules.csv"),
      ".",
    ];
  }
  return [
    "Next, ",
    button("answer a round of questions", () => go({tab: "questions"}), {className: "link"}),
    " and press Learn, or browse below. Then export the data, or run again to train on it.",
  ];
}

function drawSummary() {
  const findings = data.findings.length
    ? [
        ` There ${data.findings.length == 1 ? "is" : "are"} `,
        button(`${plural(data.findings.length, "finding")} about the classes`, () => go({tab: "classes"}), {
          className: "link",
        }),
        ".",
      ]
    : [];
  $("#summary").replaceChildren(
    make("p", {}, data.sentences.join(" "), ...findings),
    make("p", {hidden: !data.model}, data.model?.sentences.join(" ")),
    make("p", {}, ...nextStep()),
  );
  drawPiles();
  drawStatus();
}

function drawClasses() {
  const names = liveClasses().toSorted((a, b) => a.localeCompare(b));
  fillSelect($("#label"), names, "All classes");
  fillSelect($("#mergeFrom"), names, "Choose a class");
  fillSelect($("#mergeInto"), names, "Choose a class");
  $("#merges").replaceChildren(
    ...Object.entries(data.merges).map(([label, target]) =>
      make(
        "li",
        {},
        `${label} is merged into ${target}. `,
        button("Part them", () => inTurn(() => merge(label, ""))),
      ),
    ),
  );
  $("#findings").hidden = !data.findings.length;
  $("#findings ul").replaceChildren(
    ...data.findings.map(({kind, classes: [outer, inner], message}) => {
      const canMerge = ["synonyms", "nested"].includes(kind) && names.includes(outer) && names.includes(inner);
      return make(
        "li",
        {},
        `${message} `,
        canMerge && button(`Merge ${inner} into ${outer}`, () => inTurn(() => merge(inner, outer))),
      );
    }),
  );
}

function drawClassTables() {
  const browse = ([label]) =>
    go({tab: "pictures", label: Object.hasOwn(data.merges, label) ? data.merges[label] : label});
  drawTable($("#classes"), data.tables.classes, browse);
  drawTable($("#swaps"), data.tables.swaps, browse);
}

function drawStatus() {
  const count = gallery.selected.size,
    answered = gallery.rows.filter(row => view.tab == "questions" && gallery.cards.get(row)?.decision);
  const parts = [count ? `${number(count)} selected` : "", source.status];
  if (view.tab == "questions") parts.unshift(`${answered.length} of ${gallery.rows.length} answered`);
  $("#status").textContent = parts.filter(Boolean).join(" · ");
  $("#actions").hidden = !gallery.rows.length;
  $("#actions").classList.toggle("many", count > 0);
  $("#selectAll").textContent = count ? "Select none" : "Select all";
  $("#undo").disabled = !undoSteps.length;
  $("#save").disabled = !source.lines?.size;
}

async function refreshSummary() {
  const merges = JSON.stringify(data.merges);
  Object.assign(data, await source.summary());
  drawSummary();
  drawClassTables();
  if (merges != JSON.stringify(data.merges)) drawClasses();
}

let summaryTimer;
function refreshSummarySoon() {
  drawStatus();
  clearTimeout(summaryTimer);
  summaryTimer = setTimeout(() => refreshSummary().catch(error => say(error.message, true)), 300);
}

// After a change in another tab, or to the file itself. The list stays as it is.
async function catchUpNow() {
  await refreshSummary();
  const cards = await source.cards(rowsOnPage());
  gallery.cards = new Map(cards.map(card => [card.row, card]));
  redrawCards();
}

const catchUp = () => inTurn(catchUpNow);

async function merge(label, target, isUndoing = false) {
  const before = Object.hasOwn(data.merges, label) ? data.merges[label] : "";
  if (target && liveClasses().length < 3) throw new Error("A classifier needs two classes, so these cannot merge.");
  await source.merge(label, target);
  if (!isUndoing) undoSteps.push(() => merge(label, before, true));
  await catchUpNow();
  say(
    target
      ? `Merged ${label} into ${target}. The next run scores and trains them as one.`
      : `${label} is a class of its own again.`,
  );
}

async function learn() {
  say("Learning from your decisions…");
  $("#learn").disabled = true;
  try {
    const {kept, dropped} = await source.call("learn");
    await refreshSummary();
    history.pushState(null, "", addressOf({...FIRST_VIEW, tab: "questions"}));
    await showView();
    $("nav").scrollIntoView({block: "nearest"});
    say(
      `Scored again. Of the rows that you did not decide, ${number(kept)} more are kept and ${number(dropped)} more are dropped.`,
    );
  } finally {
    $("#learn").disabled = false;
  }
}

// The model

function drawMatrix({confusion}) {
  const counts = new Map(confusion.map(([label, predicted, count]) => [`${label} ${predicted}`, count]));
  const wrong = confusion.filter(([label, predicted]) => label != predicted); // the commonest first
  const isWhole = data.classes.length <= MATRIX_SIZE;
  const shown = isWhole
    ? [...data.classes.keys()]
    : [...new Set(wrong.flatMap(cell => cell.slice(0, 2)))].slice(0, MATRIX_SIZE);
  const open = (label, predicted) =>
    go({tab: "mistakes", label, predicted}).then(() => $("#truth").scrollIntoView({block: "center"}));

  function cell(row, column) {
    const count = counts.get(`${row} ${column}`),
      [label, predicted] = [data.classes[row], data.classes[column]];
    if (!count) return make("td", {});
    const node = button(number(count), () => open(label, predicted), {
      title: `Labelled ${label}, taken for ${predicted}`,
    });
    Object.assign(node.dataset, {label, predicted});
    node.style.background = row == column ? "#cfe8d8" : `rgb(226 74 58 / ${0.15 + (0.6 * count) / wrong[0][2]})`;
    return make("td", {}, node);
  }

  const heading = scope => at => make("th", {scope, title: data.classes[at]}, make("span", {}, data.classes[at]));
  $("#matrixNote").textContent = !confusion.length
    ? "These are the model's mistakes. This run did not store its answers. Run it again for the confusion matrix."
    : `The model's mistakes: each row is a label, and each column its answer. Press a cell to see its pictures.${isWhole ? "" : " Only the most confused classes are drawn."}`;
  if (!confusion.length) return;
  $("#matrix").append(
    make(
      "table",
      {},
      make("tr", {}, make("th", {}), ...shown.map(heading("col"))),
      ...shown.map(row => make("tr", {}, heading("row")(row), ...shown.map(column => cell(row, column)))),
    ),
  );
  const rows = wrong.map(([label, predicted, count]) => [data.classes[label], data.classes[predicted], count]);
  drawTable($("#confused"), {columns: ["labelled", "taken for", "rows"], rows}, row => open(row[0], row[1]), 8);
}

function drawDetails() {
  $("#model").hidden = $("[data-tab=mistakes]").hidden = !data.model;
  if (data.model) {
    $("#network").textContent = data.model.network;
    drawTable($("#accuracy"), data.model.tables.accuracy);
    drawTable($("#measured"), data.model.tables.measured, ([label]) => go({tab: "mistakes", label}));
    $("#curves").append(
      ...data.model.curves.map(({picture, caption}) =>
        make(
          "figure",
          {},
          make("img", {src: `data:image/svg+xml;base64,${picture}`, alt: caption}),
          make("figcaption", {}, caption),
        ),
      ),
    );
    fillSelect(
      $("#truth"),
      data.classes.toSorted((a, b) => a.localeCompare(b)),
      "Mistakes in all classes",
    );
    drawMatrix(data.model);
  }
  $("#read").textContent = data.read;
  $("#command").textContent = data.command;
  $("#again").hidden = !data.command;
  $("#rejectedNote").textContent = data.rejectedCount
    ? "rejected.csv lists every rejected row."
    : "No row was rejected.";
  if (data.rejectedCount) drawTable($("#rejected"), data.tables.rejected);
}

// Keys and buttons

const DECIDING_KEYS = {k: "keep", d: "drop", a: "accept", r: "relabel", s: "unsure", c: "clear"};

function actionFor({key, shiftKey, ctrlKey, metaKey, altKey, repeat, target}) {
  const letter = key.toLowerCase(),
    inGallery = gallery.rows.length > 0 || GALLERY_TABS.includes(view.tab);
  if (altKey) return;
  if (letter == "z" && !shiftKey) return undo;
  if (ctrlKey || metaKey)
    return letter == "a" && inGallery && !$("#viewer").open ? () => select(gallery.rows) : undefined;
  if (key == "?") return () => $("#keys").showModal();
  if (letter == "l" && data.served && !repeat) return learn;
  if (!inGallery) return;
  if (letter == "d" && shiftKey) return () => decide("drop everywhere");
  if (DECIDING_KEYS[letter]) return () => decide(DECIDING_KEYS[letter]);
  const step = {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -cardsInALine(), ArrowDown: cardsInALine()}[key];
  if (step) return () => moveTo(gallery.at + step, {extend: shiftKey && !$("#viewer").open});
  if (letter == "f") return showLookAlikes;
  if ($("#viewer").open) return key == " " && !target.closest("button, a") ? () => $("#viewer").close() : undefined;
  if ((key == " " || key == "Enter") && !target.closest("button, a")) return openViewer;
  if (letter == "x") return () => toggleSelected(gallery.rows[gallery.at]);
  if (key == "Escape") return () => select([]);
  if (key == "/") return () => $("#search").focus();
}

function listen() {
  addEventListener("keydown", event => {
    if ($("#picker").open || $("#keys").open || event.target.closest("select, input:not([type=checkbox])")) return;
    const action = actionFor(event);
    if (!action) return;
    event.preventDefault();
    inTurn(action);
  });
  addEventListener("popstate", () => inTurn(showView));
  addEventListener("beforeunload", event => source.couldLoseWork && event.preventDefault());
  for (const dialog of all("dialog")) dialog.onclick = event => event.target == dialog && dialog.close();
  for (const tab of all("nav button")) tab.onclick = () => go({tab: tab.dataset.tab});

  // A control gives the focus back, so that the next key decides and does not type.
  const choose = (control, change) =>
    (control.onchange = () => {
      go(change(control.value));
      control.blur();
    });
  choose($("#label"), label => ({label}));
  choose($("#order"), order => ({order}));
  choose($("#truth"), label => ({label, predicted: ""}));
  $("#mode").onchange = () =>
    ($("#search").placeholder =
      $("#mode").value == "words" ? "cartoon, watermark, a red car…" : "Words of a caption or file name");
  $("#filters").onsubmit = event => {
    event.preventDefault();
    go({text: "", words: "", like: "", [$("#mode").value]: $("#search").value.trim()});
    document.activeElement.blur();
  };
  $("#search").oninput = () => $("#search").value || !(view.text || view.words) || go({text: "", words: ""});
  $("#alike button").onclick = () => go({like: ""});
  $("#merging").onsubmit = event => {
    event.preventDefault();
    const [label, target] = [$("#mergeFrom").value, $("#mergeInto").value];
    if (label && target && label != target) inTurn(() => merge(label, target));
    else say("Choose two different classes.", true);
  };

  for (const one of all("#gallery .previous")) one.onclick = () => inTurn(() => moveTo(firstOnPage() - PAGE_SIZE));
  for (const one of all("#gallery .next")) one.onclick = () => inTurn(() => moveTo(firstOnPage() + PAGE_SIZE));
  $("#selectAll").onclick = () => inTurn(() => select(gallery.selected.size ? [] : gallery.rows));
  $("#actions").append(
    ...Object.entries(DECIDING_KEYS).map(([key, choice]) =>
      make(
        "button",
        {onclick: () => inTurn(() => decide(choice))},
        `${choice[0].toUpperCase()}${choice.slice(1)} `,
        make("kbd", {}, key.toUpperCase()),
      ),
    ),
  );
  $("#undo").onclick = () => inTurn(undo);
  $("#learn").onclick = () => inTurn(learn);
  $("#showKeys").onclick = () => $("#keys").showModal();
  $("#save").onclick = () => {
    source.save();
    say(
      "If the download arrived, run again with --overrules and its path. Your changes stay here until a new report shows them.",
    );
  };
}

function start() {
  $("h1").textContent = document.title = `${data.served ? "Review of" : "Report on"} ${data.name}`;
  for (const node of all(".served, #learn, [data-tab=questions]")) node.hidden = !data.served;
  $("#save").hidden = data.served;
  $("#mode").hidden = !data.can?.words;
  $("#mode").value = data.can?.words ? "words" : "text";
  if (!data.served) {
    const held = data.cards.filter(card => card.action).length;
    $("#sample").textContent =
      held == countOf("rows") && !data.model
        ? ""
        : `This file holds ${number(held)} of the ` +
          `${number(countOf("rows"))} training rows${data.model ? " and the model's worst mistakes" : ""}. ` +
          "webvision review shows every picture at full size, and learns from your decisions.";
  }
  listen();
  drawSummary();
  drawClasses();
  drawClassTables();
  drawDetails();
  inTurn(async () => {
    if (!data.served) await refreshSummary();
    await showView();
  });
}

start();
