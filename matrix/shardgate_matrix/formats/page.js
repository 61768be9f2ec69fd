"use strict";

const PAGE = 100;
const byId = (id) => document.getElementById(id);

function add(parent, tag, text, className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function listTests({ rows, answers }) {
  const reasons = answers.map(([, , reason]) => reason.toLowerCase());
  const tests = rows.map(([name, ...own]) => {
    const bases = own.filter((i) => answers[i][0] === "runs").map((i) => answers[i][1]);
    const kind = bases.includes("observed") ? "seen" : bases.length ? "predicted" : "nowhere";
    return { name, own, kind, lower: name.toLowerCase() };
  });
  let found = tests;
  let start = 0;

  function draw(from) {
    start = from;
    const shown = found.slice(start, start + PAGE);
    byId("tests").replaceChildren();
    for (const test of shown) {
      const row = byId("tests").insertRow();
      add(row, "th", test.name).scope = "row";
      for (const [state, basis, reason] of test.own.map((i) => answers[i])) {
        const cell = row.insertCell();
        add(cell, "span", basis === "predicted" ? `${state}, predicted` : state, `badge ${state} ${basis}`);
        if (reason) add(cell, "small", reason);
      }
    }
    byId("tests").closest(".scroll").scrollTop = 0;
    byId("count").textContent = shown.length ? `${start + 1} to ${start + shown.length} of ${found.length}` : "No test";
    byId("back").disabled = start === 0;
    byId("next").disabled = start + PAGE >= found.length;
  }

  function filter() {
    const words = byId("search").value.trim().toLowerCase();
    const kind = byId("which").value;
    const says = (test) => test.lower.includes(words) || test.own.some((i) => reasons[i].includes(words));
    found = tests.filter((test) => (kind === "all" || test.kind === kind) && says(test));
    draw(0);
  }

  byId("search").addEventListener("input", filter);
  byId("which").addEventListener("change", filter);
  byId("back").addEventListener("click", () => draw(start - PAGE));
  byId("next").addEventListener("click", () => draw(start + PAGE));
  filter();
}

// A link to something that is folded away unfolds it.
function reveal(hash) {
  const target = byId(hash.slice(1));
  for (let each = target; each; each = each.parentElement) {
    if (each.tagName === "DETAILS") each.open = true;
  }
  return target;
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (link) reveal(link.hash);
});
if (location.hash) reveal(location.hash)?.scrollIntoView();

for (const button of navigator.clipboard ? document.querySelectorAll(".copy") : []) {
  button.hidden = false;
  button.addEventListener("click", () =>
    navigator.clipboard.writeText(button.parentElement.nextElementSibling.textContent).then(
      () => (button.textContent = "Copied"),
      () => (button.textContent = "Not allowed here"),
    ),
  );
}

if (byId("data")) listTests(JSON.parse(byId("data").textContent));
