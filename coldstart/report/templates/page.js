const systems = JSON.parse(document.getElementById("data").textContent);

async function draw(element, spec) {
  element.drawn?.finalize();
  const title = { text: spec.title, limit: Math.max(element.clientWidth - 10, 200) };
  const fitted = { ...spec, title, width: "container", autosize: { type: "fit-x", contains: "padding" } };
  element.drawn = await vegaEmbed(element, fitted, { actions: false, renderer: "svg" });
}

// Text goes in through textContent alone, so that a skill's name is never read as markup.
function table(rows) {
  const element = document.createElement("table");
  rows.forEach((cells, index) => {
    const row = element.insertRow();
    for (const cell of cells) row.appendChild(document.createElement(index ? "td" : "th")).textContent = cell;
  });
  return element;
}

async function showSkill(section, system, skill) {
  const reached = [["opportunity", ...system.spans], ["students", ...skill.students]];
  const parameters = skill.parameters.map(([model, name, value, bound]) => [model, name, value, bound ? "on a bound" : ""]);
  const tables = [table(reached)];
  if (parameters.length) tables.push(table([["model", "parameter", "value", ""], ...parameters]));
  section.querySelector(".skill-facts").replaceChildren(...tables);

  const numbers = skill.curves.values();
  const next = () => { const thousandths = numbers.next().value; return thousandths < 0 ? null : thousandths / 1000; };
  const elements = section.querySelectorAll(".skill-chart");
  for (const [index, spec] of system.skillCharts.entries()) {
    const values = system.models.flatMap((model) =>
      system.spans.map((span) => ({ model, x: Number(span), value: next(), low: next(), high: next() })));
    await draw(elements[index], { ...spec, title: skill.name, data: { values } });
  }
}

function setUpPicker(section, system) {
  const select = section.querySelector("select");
  const search = section.querySelector("input");
  let drawing = Promise.resolve();
  const show = () => {
    const skill = system.skills[select.value];
    if (skill) drawing = drawing.then(() => showSkill(section, system, skill));
  };
  const list = () => {
    const wanted = search.value.toLowerCase();
    const matches = [...system.skills.entries()].filter(([, skill]) => skill.name.toLowerCase().includes(wanted));
    select.replaceChildren(...matches.map(([index, skill]) => new Option(skill.name, index)));
    show();
  };
  select.addEventListener("change", show);
  search.addEventListener("input", list);
  list();
}

for (const section of document.querySelectorAll(".system")) {
  const system = systems[section.dataset.index];
  // A closed section has no width to draw in, so each is drawn when first opened.
  const drawOnce = async () => {
    if (!section.open || section.started) return;
    section.started = true;
    if (system.skills) setUpPicker(section, system);
    for (const element of section.querySelectorAll("[data-chart]")) await draw(element, system.charts[element.dataset.chart]);
    section.dataset.drawn = "true";
  };
  section.addEventListener("toggle", drawOnce);
  drawOnce();
}
