// The gallery: a list of rows, of which one page of cards is drawn. A decision applies to the selected rows, or else
// to the current one.

const PAGE_SIZE = 60;
const source = new (data.served ? ServerSource : FileSource)(() => catchUp());
const gallery = {rows: [], total: 0, at: 0, anchor: 0, selected: new Set(), cards: new Map()};
const undoSteps = [];
const unconfirmed = new Set(); // for each write that is under way, the changes that undo it

// Whatever the reader does takes its turn, so that keys pressed while a page is loading still hit the right cards.
let turns = Promise.resolve();
function inTurn(work) {
  turns = turns.then(work).catch(error => say(error.message, true));
  return turns;
}

const firstOnPage = () => gallery.at - (gallery.at % PAGE_SIZE);
const rowsOnPage = () => gallery.rows.slice(firstOnPage(), firstOnPage() + PAGE_SIZE);
const currentCard = () => gallery.cards.get(gallery.rows[gallery.at]);
const liveClasses = () => data.classes.filter(name => !Object.hasOwn(data.merges, name));

async function loadCards(rows) {
  const missing = rows.filter(row => !gallery.cards.has(row));
  for (let start = 0; start < missing.length; start += 5000) {
    for (const card of await source.cards(missing.slice(start, start + 5000))) gallery.cards.set(card.row, card);
  }
  return rows.map(row => gallery.cards.get(row));
}

async function showRows({rows, total}, at = 0) {
  at = Math.max(0, Math.min(at, rows.length - 1));
  Object.assign(gallery, {rows, total, at, anchor: at, selected: new Set(), cards: new Map()});
  await drawPage();
}

// Deciding

// Each gives a card's decision and new label.
const CHOICES = {
  keep: () => ["keep", ""],
  drop: () => ["drop", ""],
  unsure: () => ["unsure", ""],
  clear: () => ["undo", ""],
  accept: card =>
    card.suggested_label ? ["relabel", card.suggested_label] : [card.action == "kept" ? "keep" : "drop", ""],
};

function showChanges(changes) {
  for (const [row, decision, new_label] of changes) {
    Object.assign(gallery.cards.get(row) ?? {}, {decision: decision == "undo" ? "" : decision, new_label});
  }
  redrawCards();
}

async function takeBack(error) {
  [...unconfirmed].reverse().forEach(showChanges);
  unconfirmed.clear();
  await catchUpNow().catch(() => {});
  say(`Not saved. ${error.message}`, true);
}

// The cards change at once, and change back if the decisions could not be written. Returns the changes that undo these.
function write(changes) {
  const cards = changes.map(([row]) => gallery.cards.get(row));
  const before = cards.map(card => [card.row, card.decision || "undo", card.new_label]);
  unconfirmed.add(before);
  source.decide(changes).then(
    () => {
      unconfirmed.delete(before);
      refreshSummarySoon();
    },
    error => inTurn(() => takeBack(error)),
  );
  showChanges(changes);
  return before;
}

// `choice` is a key of CHOICES, "relabel" or "drop everywhere". With `only`, it is for that card alone.
async function decide(choice, only) {
  const many = !only && gallery.selected.size > 0;
  let cards = await loadCards(
    only ? [only.row] : many ? [...gallery.selected] : gallery.rows.slice(gallery.at, gallery.at + 1),
  );
  if (choice == "drop everywhere")
    cards = await loadCards([...new Set(cards.flatMap(card => [card.row, ...card.others]))]);
  const fixed = cards.filter(card => card.fixed);
  cards = cards.filter(card => !card.fixed);
  say(fixed.length ? `${plural(fixed.length, "row")} cannot be changed: ${fixed[0].fixed}.` : "");
  if (!cards.length) return;

  let chosen = CHOICES[choice] ?? CHOICES.drop;
  if (choice == "relabel") {
    const names = liveClasses(),
      suggested = names.filter(name => name == cards[0].suggested_label);
    const name = await pickName([...new Set([...suggested, ...names])]);
    if (name === undefined) return;
    chosen = card => (name == card.label ? ["keep", ""] : ["relabel", name]);
  }
  const before = write(cards.map(card => [card.row, ...chosen(card)])),
    place = gallery.rows[gallery.at];
  undoSteps.push(async () => {
    await loadCards(before.map(([row]) => row));
    write(before);
    if (gallery.rows.includes(place)) await moveTo(gallery.rows.indexOf(place));
    say(`Undid the last change, to ${plural(before.length, "row")}.`);
  });
  if (many) {
    if (!fixed.length) say(`Changed ${plural(cards.length, "row")}. Z undoes it.`);
    gallery.selected.clear();
  }
  await moveTo(gallery.at + (only || many || choice == "clear" ? 0 : 1), {scroll: !only});
}

async function undo() {
  await undoSteps.pop()?.();
  drawStatus();
}

// Moving and selecting

async function moveTo(place, {extend = false, scroll = true} = {}) {
  const first = firstOnPage();
  gallery.at = Math.max(0, Math.min(place, gallery.rows.length - 1));
  if (extend) {
    const [from, to] = [gallery.anchor, gallery.at].sort((a, b) => a - b);
    gallery.selected = new Set(gallery.rows.slice(from, to + 1));
  } else {
    gallery.anchor = gallery.at;
  }
  if (firstOnPage() != first) await drawPage();
  markCards();
  const node = $("#cards .current");
  if (scroll) node?.scrollIntoView({block: "nearest"});
  if (!$("dialog[open]")) node?.focus({preventScroll: true});
  rememberView();
}

function toggleSelected(row) {
  if (row !== undefined && !gallery.selected.delete(row)) gallery.selected.add(row);
  markCards();
}

function select(rows) {
  gallery.selected = new Set(rows);
  markCards();
}

const cardsInALine = () => getComputedStyle($("#cards")).gridTemplateColumns.split(" ").length;

// Drawing

function describeState(card) {
  const {action, target} = outcome(card);
  if (card.decision == "unsure") return `You were unsure, so it stays ${action}`;
  if (card.decision) return action == "relabelled" ? `You relabelled it ${target}` : `You ${action} it`;
  return action == "relabelled" ? `Relabelled ${target}` : action == "kept" ? "Kept" : "Dropped";
}

function describeTest({tested}) {
  if (!tested || (tested.right && view.tab != "mistakes")) return "";
  const says = tested.predicted || (tested.right ? "the same" : "another class");
  return `The model says ${says} (${Math.round(100 * tested.confidence)}%)`;
}

function otherLabels(card) {
  const staying = card.others.map(row => gallery.cards.get(row)).filter(other => other && outcome(other).target);
  if (!staying.length) return "";
  const names = [...new Set(staying.map(other => outcome(other).target))].join(", ");
  if (outcome(card).target) return make("span", {className: "note"}, `Also in the data as ${names}`);
  const dropAll = button("Drop there too", () => inTurn(() => decide("drop everywhere", card)), {className: "link"});
  return make("span", {className: "also"}, `Still in the data as ${names}. `, card.fixed ? "" : dropAll);
}

function cardButtons(card) {
  const isAccepted = card.decision == "relabel" && card.new_label == card.suggested_label;
  const one = (text, choice, pressed, title) => {
    const chosen = pressed && choice != "relabel" ? "clear" : choice; // a second press takes it back
    const properties = {className: choice, ariaPressed: pressed, title, tabIndex: -1};
    return button(text, () => inTurn(() => decide(chosen, card)), properties);
  };
  return make(
    "div",
    {className: "bar"},
    card.suggested_label &&
      one(`Accept ${card.suggested_label}`, "accept", isAccepted, "Accept the suggested class (A)"),
    one("Keep", "keep", card.decision == "keep", `Keep as ${card.label} (K)`),
    one("Drop", "drop", card.decision == "drop", "Drop (D)"),
    one("Class…", "relabel", card.decision == "relabel" && !isAccepted, "Choose another class (R)"),
    one("?", "unsure", card.decision == "unsure", "Unsure (S)"),
  );
}

function cardPictures(card, size) {
  const shown = [card, gallery.cards.get(card.original)].filter(Boolean);
  const images = shown.map(one => make("img", {src: source.picture(one, size), alt: one.image, draggable: false}));
  return make("div", {className: "pictures", hidden: !data.hasImages}, ...images);
}

// All of a card but its pictures, which are left alone when it is drawn again.
function cardWords(card) {
  const {label, target} = outcome(card),
    isDecided = card.decision && card.decision != "unsure";
  const score = make(
    "span",
    {className: "note", title: "The probability that the label is right"},
    card.score?.toFixed(2),
  );
  return [
    make(
      "div",
      {className: "heading"},
      make("b", {}, target && target != label ? `${label} → ${target}` : label),
      score,
    ),
    card.action && make("span", {className: "state"}, describeState(card)),
    !isDecided && card.reason && make("span", {className: "reason", title: card.reason}, card.reason),
    describeTest(card) && make("span", {}, describeTest(card)),
    otherLabels(card),
    make("span", {className: "caption", title: card.caption}, card.caption),
    card.fixed ? make("span", {className: "note"}, `No decision: ${card.fixed}`) : cardButtons(card),
  ].filter(Boolean);
}

function fillCard(node, card) {
  while (node.lastChild.className != "pictures") node.lastChild.remove();
  node.append(...cardWords(card));
  node.className = `card ${outcome(card).action}${card.decision ? " decided" : ""}`;
  return node;
}

function drawCard(card, place) {
  const box = make("input", {type: "checkbox", ariaLabel: "Select", tabIndex: -1});
  const node = make("div", {tabIndex: -1}, box, cardPictures(card, "thumbnail"));
  Object.assign(node.dataset, {row: card.row, image: card.image});
  node.onmousedown = event => event.shiftKey && event.preventDefault(); // which would select text
  node.onclick = ({target, shiftKey, ctrlKey, metaKey}) =>
    inTurn(async () => {
      await moveTo(place, {extend: shiftKey, scroll: false});
      if (shiftKey) return;
      if (target == box || ctrlKey || metaKey) toggleSelected(card.row);
      else if (target.closest(".pictures")) openViewer();
    });
  return fillCard(node, card);
}

async function drawPage() {
  const cards = await loadCards(rowsOnPage()),
    first = firstOnPage(),
    count = gallery.rows.length;
  $("#cards").replaceChildren(...cards.map((card, at) => drawCard(card, first + at)));
  const cut = count < gallery.total ? `the first ${number(count)} of ` : view.words || view.like ? "the nearest " : "";
  $("#range").textContent = count
    ? `${number(first + 1)} to ${number(first + cards.length)} of ${cut}${number(gallery.total)}`
    : "No pictures here.";
  for (const one of all("#gallery .previous")) one.disabled = !first;
  for (const one of all("#gallery .next")) one.disabled = first + PAGE_SIZE >= count;
  for (const one of all("#gallery .previous, #gallery .next")) one.hidden = count <= PAGE_SIZE;
  $("#selectAll").hidden = !count;
  markCards();
}

function redrawCards() {
  for (const node of $("#cards").children) fillCard(node, gallery.cards.get(Number(node.dataset.row)));
  markCards();
}

function markCards() {
  [...$("#cards").children].forEach((node, at) => {
    const isSelected = gallery.selected.has(Number(node.dataset.row)),
      isCurrent = firstOnPage() + at == gallery.at;
    node.classList.toggle("current", isCurrent);
    node.classList.toggle("selected", isSelected);
    node.firstChild.checked = isSelected;
    node.tabIndex = isCurrent ? 0 : -1;
  });
  if ($("#viewer").open) drawViewer();
  drawStatus();
}

function openViewer() {
  if (!currentCard()) return;
  gallery.selected.clear(); // keys now decide about the picture in view
  $("#viewer").showModal();
  markCards();
}

function drawViewer() {
  const card = currentCard(),
    step = by => () => inTurn(() => moveTo(gallery.at + by));
  if (!card) return $("#viewer").close();
  const file = `${card.image} · ${card.width} × ${card.height}${data.served ? "" : " · this file holds only a thumbnail"}`;
  const original = make(
    "a",
    {href: source.picture(card, "original"), target: "_blank", rel: "noreferrer"},
    "Full size",
  );
  const node = fillCard(make("div", {tabIndex: -1}, cardPictures(card, "original")), card);
  $("#viewer").replaceChildren(
    node,
    make("p", {className: "note"}, file),
    make(
      "div",
      {className: "bar pager"},
      data.served && data.hasImages && original,
      canCompare(card) && button("Look-alikes", showLookAlikes),
      button("Previous", step(-1)),
      button("Next", step(1)),
      button("Close", () => $("#viewer").close()),
    ),
  );
  node.focus();
}

const canCompare = card => data.can?.like && card?.action && ["", "duplicate"].includes(card.fault);
