// Outlines all pieces of a value and scrolls to them, inside the document's own pane. The page and
// the focus stay where they are.
function showPlace(row) {
  const section = row.closest("section"), marks = [...section.querySelectorAll("mark")];
  for (const mark of marks)
    mark.classList.toggle("current", mark.dataset.values.split(" ").includes(row.dataset.value));
  const first = marks.find((mark) => mark.classList.contains("current") && mark.offsetParent);
  if (first) showMark(first);
}

function showMark(mark) {
  const pane = mark.closest(".document"), place = mark.getBoundingClientRect(), frame = pane.getBoundingClientRect();
  pane.scrollTop += place.top - frame.top - frame.height / 3;
  if (place.left < frame.left || place.right > frame.right) pane.scrollLeft += place.left - frame.left - 20;
}

for (const kind of ["click", "focusin"])
  document.addEventListener(kind, (event) => {
    const row = event.target.closest("tr[data-value]");
    if (row && event.target.closest("a")) event.preventDefault();
    if (row) showPlace(row);
  });
