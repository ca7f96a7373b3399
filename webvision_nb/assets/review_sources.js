// Where cards and decisions live. The page talks to `source`, which is the server, or else this file together with
// the browser's storage. A change is [row, decision, new label], and the decision "undo" takes one back.

const data = JSON.parse($("#data").textContent);

// What becomes of a row: its pile, and the class that it ends up in.
function outcome(card) {
  const merged = name => (Object.hasOwn(data.merges, name) ? data.merges[name] : name);
  const action = {keep: "kept", relabel: "relabelled", drop: "dropped"}[card.decision] ?? card.action ?? "kept";
  const label = merged(card.label);
  if (action == "dropped") return {action, label, pile: card.fault ? "copies" : action};
  const target = action == "kept" ? label : merged(card.decision == "relabel" ? card.new_label : card.suggested_label);
  const pile = target == label ? "kept" : "relabelled";
  return {action: pile, label, pile, target};
}

class ServerSource {
  version = data.version;
  waiting = 0; // writes that the server has not confirmed yet
  queue = Promise.resolve();
  batch = null; // decisions at the end of the queue, not sent yet

  constructor(onChange) {
    this.onChange = onChange;
    const look = () => document.hidden || this.waiting || this.call("version").catch(() => {});
    setInterval(look, 3000);
    addEventListener("focus", look);
  }

  // Calls go one at a time, so that the file gets the decisions in the order in which they were made.
  call(name, body = {}) {
    this.batch = null;
    const answer = this.queue.then(async () => {
      if (this.batch?.body == body) this.batch = null;
      const options = {method: "POST", headers: {"Content-Type": "application/json"}, body: JSON.stringify(body)};
      const response = await fetch(`call/${name}?sitting=${data.sitting}`, options).catch(() => {
        throw new Error("The server does not answer. Start it again with webvision review, and open its new address.");
      });
      const found = await response.json().catch(() => ({error: `The server answered ${response.status}.`}));
      if (!response.ok) throw new Error(found.error);
      const changedElsewhere = found.before != this.version;
      this.version = found.version;
      if (changedElsewhere) this.onChange();
      return found.result;
    });
    this.queue = answer.catch(() => {});
    return answer;
  }

  write(name, body) {
    this.waiting++;
    return this.call(name, body).finally(() => this.waiting--);
  }

  find(filters) {
    return this.call("find", filters);
  }
  mistakes(cell) {
    return this.call("mistakes", cell);
  }
  cards(rows) {
    return this.call("cards", {rows});
  }
  summary() {
    return this.call("summary");
  }

  // Keys can be quicker than the disk, so decisions that have to wait go together.
  decide(changes) {
    if (!this.batch) {
      const body = {changes: []};
      this.batch = {body, written: this.write("decide", body)};
    }
    this.batch.body.changes = this.batch.body.changes.concat(changes);
    return this.batch.written;
  }

  merge(label, target) {
    return this.write("merge", {label, target});
  }
  picture(card, size) {
    return `${size}/${card.row}?content=${card.content}`;
  }
  get couldLoseWork() {
    return this.waiting > 0;
  }

  get status() {
    return this.waiting ? "Saving…" : `${plural(countOf("decided"), "decision")} in overrules.csv`;
  }
}

// The file knows the decisions that its run obeyed. Storage holds the lines that differ from those, and Save writes
// only these, so a saved file cannot revert what was decided elsewhere.
class FileSource {
  key = `webvision_nb ${data.sitting}`;
  byRow = new Map(data.cards.map(card => [card.row, card]));
  decisions = new Map(data.obeyed.map(line => [this.id(line), this.words(line)]));
  merges = new Map(Object.entries(data.merges));
  lines = new Map();
  isStored = true;

  constructor(onChange) {
    // A saved line has done its work once the run has moved on from what it was decided against.
    this.update(() => {
      for (const [id, line] of this.lines) {
        const now = this.obeyed(line);
        if (now != line.against && (line.saved || now == this.words(line))) this.lines.delete(id);
      }
    });
    addEventListener("storage", () => {
      this.update();
      onChange();
    });
  }

  id({image, label}) {
    return JSON.stringify([image, label]);
  }
  words({decision, new_label}) {
    return decision && decision != "undo" ? `${decision} ${new_label}` : "";
  }

  obeyed(line) {
    if (!line.image) return this.merges.has(line.label) ? `merge ${this.merges.get(line.label)}` : "";
    return this.decisions.get(this.id(line)) ?? "";
  }

  // Storage is read just before it is written, since another tab may have added to it.
  update(change) {
    try {
      if (this.isStored) this.lines = new Map(JSON.parse(localStorage.getItem(this.key) ?? "[]"));
    } catch {
      this.isStored = false;
    }
    if (!change) return;
    change();
    try {
      localStorage.setItem(this.key, JSON.stringify([...this.lines]));
    } catch {
      this.isStored = false;
    }
  }

  put(line) {
    const id = this.id(line),
      against = this.obeyed(line),
      wasSaved = this.lines.get(id)?.wasSaved;
    this.lines.delete(id);
    // An earlier file may have been obeyed by now, and then going back needs a line too.
    if (this.words(line) != against || wasSaved) this.lines.set(id, {...line, against, wasSaved});
  }

  current(card) {
    const line = card.fixed ? undefined : this.lines.get(this.id(card));
    if (!line) return {...card};
    return {...card, decision: line.decision == "undo" ? "" : line.decision, new_label: line.new_label};
  }

  listed(cards) {
    return {rows: cards.map(card => card.row), total: cards.length};
  }

  async find({label, pile, order, text}) {
    const words = text.toLowerCase().split(/\s+/);
    const found = data.cards
      .filter(card => card.action)
      .map(card => this.current(card))
      .filter(card => {
        const end = outcome(card),
          searched = `${card.image} ${card.label} ${card.caption}`.toLowerCase();
        const inPile = !pile || pile == end.pile || pile == (card.decision ? "decided" : "undecided");
        return (
          inPile && (!label || label == end.label || label == end.target) && words.every(w => searched.includes(w))
        );
      });
    const keys = {
      doubt: card => Math.abs(card.score - 0.5) + (card.fault ? 1 : 0),
      lowest: card => card.score,
      highest: card => -card.score,
    };
    return this.listed(found.sort((a, b) => keys[order](a) - keys[order](b)));
  }

  async mistakes({label, predicted}) {
    const found = data.cards.filter(
      ({tested, label: own}) =>
        tested && (!label || own == label) && (predicted ? tested.predicted == predicted : !tested.right),
    );
    return this.listed(found.sort((a, b) => b.tested.confidence - a.tested.confidence));
  }

  async cards(rows) {
    const related = rows.map(row => this.byRow.get(row)).flatMap(card => [card.row, card.original, ...card.others]);
    return related.filter(row => this.byRow.has(row)).map(row => this.current(this.byRow.get(row)));
  }

  async summary() {
    const merges = new Map(this.merges);
    for (const {image, label, decision, new_label} of this.lines.values()) {
      if (image) continue;
      merges.delete(label);
      if (decision != "merge") continue;
      for (const [name, end] of merges) if (end == label) merges.set(name, new_label);
      merges.set(label, new_label);
    }
    return {merges: Object.fromEntries(merges)};
  }

  async decide(changes) {
    this.update(() =>
      changes.forEach(([row, decision, new_label]) => {
        const {image, label} = this.byRow.get(row);
        this.put({image, label, decision, new_label});
      }),
    );
  }

  async merge(label, target) {
    this.update(() => this.put({image: "", label, decision: target ? "merge" : "undo", new_label: target}));
  }

  // A page cannot tell whether its download was accepted, so the lines stay until a newer report shows them obeyed.
  save() {
    this.update(() => this.lines.forEach(line => (line.saved = line.wasSaved = true)));
    // A cell that a spreadsheet would run as a formula gets an apostrophe in front.
    const cell = text => `"${/^'*(\s*[=+\-@]|[\t\r])/.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
    const columns = ["image", "label", "decision", "new_label"];
    const rows = [columns, ...[...this.lines.values()].map(line => columns.map(name => line[name]))];
    const file = new Blob(["\ufeff", ...rows.map(row => `${row.map(cell).join(",")}\r\n`)], {type: "text/csv"});
    make("a", {href: URL.createObjectURL(file), download: "overrules.csv"}).click();
  }

  picture(card) {
    return `data:image/webp;base64,${data.pictures[card.content] ?? ""}`;
  }
  get couldLoseWork() {
    return !this.isStored && this.lines.size > 0;
  }

  get status() {
    if (!this.lines.size) return "";
    const count = plural(this.lines.size, "change");
    return this.isStored ? `${count} in this browser, not yet in the run` : `${count}, which this browser cannot keep`;
  }
}

// The rows of one pile, in one class or in all.
function countOf(pile, label) {
  const {columns, rows} = data.tables.classes,
    at = columns.indexOf(pile);
  return rows.reduce((sum, row) => sum + (!label || row[0] == label ? row[at] : 0), 0);
}
