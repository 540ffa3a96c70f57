// The page for correcting. The server draws each row. This sends it edits, one after the other.
const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const inputs = () => [...main.querySelectorAll("textarea")];
const inputAt = (pointer) => inputs().find((input) => input.dataset.pointer === pointer);
let token = document.querySelector("meta[name=token]").content;
let view, chosen, queue = Promise.resolve();

async function post(path, body, isRetry) {
  const response = await fetch(path, { method: "POST", headers: { "X-Token": token }, body: JSON.stringify(body) });
  if (response.status === 403 && !isRetry) {  // the server has been started again
    const page = new DOMParser().parseFromString(await (await fetch("/")).text(), "text/html");
    token = page.querySelector("meta[name=token]").content;
    return post(path, body, true);
  }
  if (!response.ok) throw new Error((await response.text()) || response.statusText);
  return response.json();
}

function inTurn(work) {
  queue = queue.then(work).catch((error) => say(`Not saved. Is typedraft review running? ${error.message}`, true));
}

function say(message, isProblem) {
  byId("status").textContent = message;
  byId("status").className = isProblem ? "problem" : "";
}

// What the server has not saved stays in the browser: a value that is not valid yet, and typing.
function remember() {
  const typing = inputs().filter((input) => input.value !== input.defaultValue);
  const unsaved = { draft: view.draft, revision: view.revision, typed: typing.map((x) => [x.dataset.pointer, x.value]) };
  if (view.draft || typing.length) localStorage.setItem(view.id, JSON.stringify(unsaved));
  else localStorage.removeItem(view.id);
}

function draw(next, typed = []) {
  const isSameRow = view?.id === next.id, focused = document.activeElement;
  const scrolled = [...main.querySelectorAll(".document, .values")].map((pane) => pane.scrollTop);
  const pictures = [...main.querySelectorAll("img")];
  view = next;
  main.replaceChildren(...new DOMParser().parseFromString(view.html, "text/html").body.childNodes);
  if (isSameRow) main.querySelectorAll("img").forEach((image, n) => pictures[n] && image.replaceWith(pictures[n]));
  for (const [pointer, text] of typed) if (inputAt(pointer)) inputAt(pointer).value = text;
  main.querySelector(".text").contentEditable = "true";  // for a caret. Changes are refused below.
  main.querySelector(".text").spellcheck = false;
  main.querySelectorAll(".document, .values").forEach((pane, n) => (pane.scrollTop = isSameRow ? scrolled[n] : 0));
  byId("number").value = view.row + 1;
  byId("count").textContent = `of ${view.rows}, ${view.checked} checked`;
  byId("switch").hidden = !main.querySelector(".pages");
  say(view.problem ?? (view.is_checked ? "This row is saved." : ""), view.problem);
  history.replaceState(null, "", `#${view.row + 1}`);
  const alike = (x) => x.dataset.pointer === focused.dataset?.pointer && x.dataset.action === focused.dataset.action;
  const target = isSameRow && [...main.querySelectorAll("[data-pointer]")].find(alike);
  if (target || !focused.isConnected || !isSameRow)
    (target || main.querySelector(".unsure textarea") || inputs()[0])?.focus({ preventScroll: Boolean(target) });
}

async function show(request) {
  const next = await post("/show", request), unsaved = JSON.parse(localStorage.getItem(next.id));
  if (unsaved?.draft && unsaved.revision === next.revision)
    draw(await post("/edit", { row: next.row, revision: next.revision, draft: unsaved.draft, action: "accept" }), unsaved.typed);
  else draw(next, unsaved?.typed);
  if (unsaved?.typed.length) say("What you typed here is not saved yet. Press Enter to save it.", true);
}

async function edit(change) {
  const next = await post("/edit", { row: view.row, revision: view.revision, draft: view.draft, ...change });
  const isRefused = next.problem && (!next.draft || JSON.stringify(next.draft) === JSON.stringify(view.draft));
  const isSent = (input) => input.dataset.pointer === change.pointer && input.value === change.text && !isRefused;
  const typing = inputs().filter((input) => input.value !== input.defaultValue && !isSent(input));
  draw(next, typing.map((input) => [input.dataset.pointer, input.value]));
  remember();
}

async function saveTyping() {
  for (const { dataset: { pointer } } of inputs()) {
    const input = inputAt(pointer);
    if (input && input.value !== input.defaultValue) await edit({ action: "type", pointer, text: input.value });
  }
}

function take(text) {
  const input = inputAt(chosen);
  if (!input || !text.trim()) return;
  input.value = text.trim();
  input.focus({ preventScroll: true });
  inTurn(saveTyping);
}

const move = (to) => inTurn(async () => {
  await saveTyping();
  await show({ row: Math.min(Math.max(to(), 0), view.rows - 1) });
});
byId("previous").onclick = () => move(() => view.row - 1);
byId("next").onclick = () => move(() => view.row + 1);
byId("number").onchange = ({ target: { value } }) => move(() => Math.round(value) - 1);
byId("switch").onclick = () => {
  byId("switch").textContent = document.body.classList.toggle("as-text") ? "Page" : "Text";
};
byId("accept").onclick = () => inTurn(async () => {
  const typed = inputs().some((input) => input.value !== input.defaultValue);
  await saveTyping();
  if (typed && view.problem) return;
  await edit({ action: "accept" });
  if (!view.problem) await show({ after: view.row });
});

main.addEventListener("input", remember);
main.addEventListener("change", () => inTurn(saveTyping));
main.addEventListener("beforeinput", (event) => event.target.closest(".text") && event.preventDefault());
main.addEventListener("focusin", ({ target }) => target.matches("textarea") && (chosen = target.dataset.pointer));
main.addEventListener("mouseup", ({ target }) => target.closest(".text") && take(getSelection().toString()));
main.addEventListener("mousedown", (event) => event.target.matches("button") && event.preventDefault());
main.addEventListener("click", ({ target: { dataset: { action, pointer } } }) => {
  if (action) inTurn(async () => {
    await saveTyping();
    await edit({ action, pointer });
    const own = inputs().filter((input) => input.dataset.pointer.startsWith(`${pointer}/`));
    const index = (input) => parseInt(input.dataset.pointer.slice(pointer.length + 1));
    if (action === "add") own.find((input) => index(input) === index(own.at(-1)))?.focus();
  });
});

// A drag over a page's picture selects the words under it.
main.addEventListener("pointerdown", (first) => {
  const page = first.target.closest(".page");
  if (!page || first.button) return;
  const band = page.appendChild(Object.assign(document.createElement("div"), { className: "band" }));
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
        inTurn(async () => take((await post("/words", { row: view.row, page: +page.dataset.page, box: boxTo(last) })).text));
    }, options);
});

document.addEventListener("keydown", (event) => {
  const { target, key, code } = event, text = main.querySelector(".text");
  const button = event.altKey && { ArrowUp: "previous", ArrowDown: "next", KeyT: "switch" }[code];
  if (button) byId(button).click();
  else if (key === "Enter" && (event.ctrlKey || event.metaKey)) byId("accept").click();
  else if (event.altKey && code === "KeyS") {
    if (!text.offsetParent) byId("switch").click();
    text.focus();
    getSelection().collapse(text.querySelector(".current") ?? text, 0);
  } else if (key === "Enter" && target === text) take(getSelection().toString());
  else if (key === "Escape" && target === text) inputAt(chosen)?.focus();
  else if (key === "Enter" && target.matches("textarea") && !event.shiftKey && !event.isComposing) {
    inputs()[inputs().indexOf(target) + 1]?.focus();
    inTurn(saveTyping);
  } else return;
  event.preventDefault();
});

const wanted = parseInt(location.hash.slice(1));
inTurn(() => show(wanted > 0 ? { row: wanted - 1 } : {}).catch(() => show({})));
