// Sorting tables, and copying them.

const byText = new Intl.Collator(undefined, { numeric: true }).compare;

// Numbers go by their value. A cell with none comes last, whichever way the rest are sorted.
function comparing(sign) {
  const number = (text) => (/^-?\d+(\.\d+)?%?( \(|$)/.test(text) ? parseFloat(text) : NaN);
  const isEmpty = (text) => text === "" || text === "-";
  return (one, other) => isEmpty(one) - isEmpty(other) || sign * (number(one) - number(other) || byText(one, other));
}

// Marks the heading as sorted, the other way if it was already. Returns its column, and how to compare its cells.
function sortBy(button) {
  const heading = button.closest("th");
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  return [heading.cellIndex, comparing(sign)];
}

function sortRows(button) {
  const [column, compare] = sortBy(button);
  const body = button.closest("table").tBodies[0];
  const text = (row) => row.cells[column].textContent.trim();
  body.append(...[...body.rows].sort((one, other) => compare(text(one), text(other))));
}

async function copy(name, kind, text) {
  const status = document.querySelector(".status");
  try {
    await navigator.clipboard.writeText(text);
    status.textContent = "Copied.";
  } catch {
    download(`${name}.${kind === "csv" ? "csv" : "tex"}`, new Blob([text]));
    status.textContent = "The browser would not copy it, so it was saved as a file.";
  }
  setTimeout(() => { status.textContent = ""; }, 3000);
}

// `copies` has the text of each table under `root`, by its name and then by kind.
function enableTables(root, copies) {
  root.addEventListener("click", ({ target }) => {
    const { sort, table, copy: kind } = target.dataset;
    if (sort !== undefined && target.closest("table").dataset.name !== "skills") sortRows(target);
    if (kind) copy(table, kind, copies[table][kind]);
  });
}

addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open])");
  for (const details of closed) details.open = true;
  addEventListener("afterprint", () => closed.forEach((details) => { details.open = false; }), { once: true });
});
