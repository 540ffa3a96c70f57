// The review page. The server keeps the work and draws each row. This sends it actions, one after
// the other, and keeps only what has been typed and not yet sent.
const byId = (id) => document.getElementById(id);
const main = document.querySelector("main"), dialog = document.querySelector("dialog");
const inputs = () => [...main.querySelectorAll("textarea")];
const inputAt = (field) => inputs().find((input) => input.dataset.field === field);
const element = (kind, properties) => Object.assign(document.createElement(kind), properties);
const addressOf = (key) => `#${encodeURIComponent(JSON.stringify(key))}`;
let view, queue = Promise.resolve();
let chosen; // The field that the person went to. A selection in the document goes nowhere else.
let typing = {}; // By field: the text, and what the field held when the typing began.

async function post(path, body) {
  const response = await fetch(path, { method: "POST", body: JSON.stringify(body) }).catch(() => {
    throw new Error("Is typedraft review still running? What you typed is kept in this browser.");
  });
  if (!response.ok) throw new Error((await response.text()) || response.statusText);
  return response.json();
}

function inTurn(work) {
  queue = queue.then(work).catch((error) => say(`Not saved. ${error.message}`, true));
}

// For the row that was on the screen at the click, and for no later one.
function onThisRow(work) {
  const row = view?.row;
  inTurn(() => view.row === row && work());
}

function say(message, isProblem) {
  byId("status").textContent = message;
  byId("status").className = isProblem ? "problem" : "";
}

function keepTyping(field, entry) {
  const kept = JSON.parse(localStorage.getItem(view.row)) ?? {}; // another tab may have added to it
  for (const each of [typing, kept]) entry ? (each[field] = entry) : delete each[field];
  if (Object.keys(kept).length) localStorage.setItem(view.row, JSON.stringify(kept));
  else localStorage.removeItem(view.row);
}

function draw(next) {
  const isSameRow = view?.row === next.row, focused = document.activeElement;
  const caret = [focused.selectionStart, focused.selectionEnd], oldPages = main.querySelector(".pages");
  const scrolled = [...main.querySelectorAll(".document, .values")].map((x) => [x.scrollLeft, x.scrollTop]);
  if (!isSameRow) [typing, chosen] = [JSON.parse(localStorage.getItem(next.row)) ?? {}, undefined];
  view = next;
  main.replaceChildren(...new DOMParser().parseFromString(view.html, "text/html").body.childNodes);
  for (const [field, { text }] of Object.entries(typing)) if (inputAt(field)) inputAt(field).value = text;
  Object.assign(main.querySelector(".text"), { contentEditable: "true", spellcheck: false }); // for a caret
  drawHeader();
  history.replaceState(null, "", addressOf(view.key));
  const leastSure = main.querySelector("tr.unsure");
  if (!isSameRow) return leastSure && zoomTo(leastSure);
  if (oldPages && main.querySelector(".pages")) {
    main.querySelector(".pages").style.width = oldPages.style.width;
    oldPages.querySelectorAll("img").forEach((image, n) => main.querySelectorAll("img")[n].replaceWith(image));
  }
  const isAlike = ({ dataset }) => ["field", "action"].every((name) => dataset[name] === focused.dataset?.[name]);
  const target = [...main.querySelectorAll("[data-field]")].find(isAlike);
  target?.focus({ preventScroll: true });
  target?.setSelectionRange?.(...caret);
  main.querySelectorAll(".document, .values").forEach((pane, n) => pane.scrollTo(...scrolled[n]));
}

function drawHeader() {
  const { all, checked, aside } = view.counts;
  byId("count").textContent = `${view.number} of ${all}, ${checked} checked` + (aside ? `, ${aside} set aside` : "");
  byId("switch").hidden = byId("whole").hidden = !main.querySelector(".pages");
  byId("undo").disabled = !view.may_undo;
  byId("done").hidden = checked + aside < all;
  const states = { checked: "This row is accepted.", aside: "This row is set aside." };
  const edited = view.may_undo ? "Your edits are kept. This row is still to be checked." : "";
  const unsent = Object.keys(typing).length && "Press Enter to keep what you typed.";
  say(view.problem || unsent || (states[view.state] ?? edited), view.problem);
}

// Enlarges the pages until the value can be read, as far as it still fits.
function zoomTo(row) {
  const pages = main.querySelector(".pages");
  const mark = pages?.querySelector(`mark[data-values="${row.dataset.value}"]`);
  if (mark?.offsetParent) {
    const { width, height } = mark.getBoundingClientRect(), pane = pages.parentElement.clientWidth;
    const factor = Math.min(16 / height, (0.9 * pane) / width);
    pages.style.width = `${Math.min(Math.max((factor * pages.clientWidth) / pane, 1), 6) * 100}%`;
  }
  showPlace(row);
}

async function act(action, about = view) {
  const { key, row, revision } = about;
  return post("act", { id: crypto.randomUUID(), key, row, revision, ...action });
}

// True if the row then differs only by what was typed here.
async function sendTyping() {
  let isAlone = true;
  for (const [field, entry] of Object.entries(typing)) {
    const next = await act({ action: "type", field, ...entry });
    if (typing[field] === entry) keepTyping(field);
    else if (typing[field]) keepTyping(field, { ...typing[field], was: next.shown }); // typed on meanwhile
    isAlone &&= next.before === view.revision && !next.problem;
    draw(next);
  }
  return isAlone;
}

function noteTyping(input) {
  const { field, was } = input.dataset;
  keepTyping(field, { text: input.value, was: typing[field]?.was ?? JSON.parse(was) });
}

function take(text) {
  const input = inputAt(chosen);
  if (!input || !text.trim()) return;
  input.value = text.trim();
  noteTyping(input);
  chosen = undefined;
  inTurn(sendTyping);
}

const go = (request) => inTurn(async () => {
  if (view) await sendTyping();
  if (!view?.problem || !Object.keys(typing).length) draw(await post("show", request()));
});

const finish = (action, word) => onThisRow(async () => {
  if (!(await sendTyping())) return view.problem || say("Another tab has changed this row. Look at it again.", true);
  const finished = await act({ action });
  if (finished.problem) return draw(finished);
  draw(await post("show", { after: finished.key }));
  const undo = element("button", { textContent: "Undo that" });
  undo.onclick = once(() => inTurn(async () => (await sendTyping(), draw(await act({ action: "undo" }, finished)))));
  byId("status").append(` ${finished.key} was ${word}. `, undo);
});

// The second click of a double click does nothing.
const once = (work) => (event) => event.detail < 2 && work(event);

async function find() {
  const { count, rows } = await post("find", { words: byId("words").value, kind: byId("kind").value });
  byId("found").textContent = `${count} found` + (count > rows.length ? `. These are the first ${rows.length}.` : "");
  byId("rows").replaceChildren(...rows.map(({ key, marks, text }) => {
    const item = element("li"), link = element("a", { href: addressOf(key), textContent: key });
    link.onclick = () => dialog.close();
    item.append(link, element("small", { textContent: ` ${marks.join(", ")}` }), element("div", { textContent: text }));
    return item;
  }));
}

function keyInAddress() {
  try {
    return JSON.parse(decodeURIComponent(location.hash.slice(1)));
  } catch {
    return undefined;
  }
}

byId("previous").onclick = () => go(() => ({ key: view.key, steps: -1 }));
byId("next").onclick = () => go(() => ({ key: view.key, steps: 1 }));
byId("accept").onclick = once(() => finish("accept", "accepted"));
byId("aside").onclick = once(() => finish("aside", "set aside"));
byId("undo").onclick = once(() => onThisRow(async () => (await sendTyping()) && draw(await act({ action: "undo" }))));
byId("whole").onclick = () => (main.querySelector(".pages").style.width = "");
byId("switch").onclick = () => (byId("switch").textContent = document.body.classList.toggle("as-text") ? "Page" : "Text");
byId("list").onclick = () => (dialog.showModal(), inTurn(find));
byId("close").onclick = () => dialog.close();
byId("words").oninput = byId("kind").onchange = () => inTurn(find);
dialog.onsubmit = (event) => event.preventDefault();
onhashchange = () => ((key) => go(() => ({ key })))(keyInAddress());

main.addEventListener("input", ({ target }) => target.matches("textarea") && noteTyping(target));
main.addEventListener("change", () => inTurn(sendTyping));
main.addEventListener("beforeinput", (event) => event.target.closest(".text") && event.preventDefault());
main.addEventListener("focusin", ({ target }) => {
  if (!target.matches("textarea") || chosen === target.dataset.field) return;
  chosen = target.dataset.field;
  zoomTo(target.closest("tr"));
});
main.addEventListener("load", () => main.querySelector(".pages .current") && showMark(main.querySelector(".pages .current")), true);
main.addEventListener("mouseup", ({ target }) => target.closest(".text") && take(getSelection().toString()));
main.addEventListener("mousedown", (event) => event.target.matches("button") && event.preventDefault());
main.addEventListener("click", once(({ target: { dataset: { action, field, text } } }) => {
  const was = inputAt(field)?.dataset.was;
  if (action) onThisRow(async () => {
    await sendTyping();
    const known = inputs().map((input) => input.dataset.field);
    draw(await act({ action, field, text, was: was && JSON.parse(was) }));
    if (action === "add") inputs().find((input) => !known.includes(input.dataset.field))?.focus();
  });
}));

// A drag over a page's picture selects the words under it.
main.addEventListener("pointerdown", (first) => {
  const page = first.target.closest(".page");
  if (!page || first.button || chosen === undefined) return;
  const band = page.appendChild(element("div", { className: "band" }));
  const frame = page.getBoundingClientRect(), over = new AbortController(), options = { signal: over.signal };
  const boxTo = (last) => {
    const xs = [first, last].map((at) => (at.clientX - frame.left) / frame.width);
    const ys = [first, last].map((at) => (at.clientY - frame.top) / frame.height);
    return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
  };
  addEventListener("pointermove", (last) => {
    const [left, top, right, bottom] = boxTo(last).map((share) => 100 * share);
    band.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  }, options);
  for (const kind of ["pointerup", "pointercancel"])
    addEventListener(kind, (last) => {
      over.abort();
      band.remove();
      if (kind === "pointerup" && Math.abs(last.clientX - first.clientX) > 4)
        onThisRow(async () => take((await post("words", { key: view.key, page: +page.dataset.page, box: boxTo(last) })).text));
    }, options);
});

document.addEventListener("keydown", (event) => {
  const { target, key, code } = event, text = main.querySelector(".text");
  const button = event.altKey && { ArrowUp: "previous", ArrowDown: "next", KeyT: "switch", KeyL: "list", KeyZ: "undo" }[code];
  if (dialog.open) return;
  if (key === "Enter" && event.repeat); // a key that is held acts once
  else if (button) byId(button).click();
  else if (key === "Enter" && (event.ctrlKey || event.metaKey)) byId("accept").click();
  else if (event.altKey && code === "KeyS") {
    if (!text.offsetParent) byId("switch").click();
    text.focus();
    getSelection().collapse(text.querySelector(".current") ?? text, 0);
  } else if (key === "Enter" && target === text) {
    const field = chosen;
    take(getSelection().toString());
    inputAt(field)?.focus();
  } else if (key === "Escape" && target === text) inputAt(chosen)?.focus();
  else if (key === "Enter" && target.matches("textarea") && !event.shiftKey && !event.isComposing) inTurn(sendTyping);
  else return;
  event.preventDefault();
});

onhashchange();
