// Finding one's way. The address alone says what is shown, as in #system=algebra&section=skills&skill=ratios.

const articles = document.querySelectorAll("article");
const chooser = document.querySelector(".chooser select");
const unpacking = [];
const systems = [];

function address(index, section, skill) {
  const parts = { system: articles.length > 1 ? data.names[index] : undefined, section, skill };
  return `#${new URLSearchParams(Object.entries(parts).filter(([, value]) => value !== undefined))}`;
}

function unpack(index) {
  return (unpacking[index] ??= (async () => {
    const bytes = Uint8Array.from(atob(data.systems[index]), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    systems[index] = await new Response(stream).json();
  })());
}

// Puts an unpacked system into its article, unless it is there already.
function build(index) {
  const [system, article] = [systems[index], articles[index]];
  if (system.table) return system;
  if (system.html) article.innerHTML = system.html; // The templates have escaped all text in it.
  for (const link of article.querySelectorAll("nav a")) link.href = address(index, link.dataset.to);
  enableTables(article, system.copies);
  const section = article.querySelector("[data-section=skills]");
  system.table = new Skills(section, system.skills, (skill) => address(index, "skills", skill));
  return system;
}

async function route(wasAsked) {
  const asked = new URLSearchParams(location.hash.slice(1));
  const index = Math.max(0, data.names.indexOf(asked.get("system")));
  await unpack(index);
  const system = build(index);
  const sections = [...articles[index].querySelectorAll("[data-section]")];
  const shown = sections.find((section) => section.dataset.section === asked.get("section")) ?? sections[0];
  const name = shown.dataset.section;
  articles.forEach((article, k) => { article.hidden = k !== index; });
  for (const section of sections) section.hidden = section !== shown;
  for (const part of document.querySelectorAll("[data-only]")) part.hidden = part.dataset.only !== name;
  for (const link of articles[index].querySelectorAll("nav a")) link.ariaCurrent = link.dataset.to === name ? "page" : null;
  if (chooser) chooser.value = index;
  const skill = name === "skills" ? asked.get("skill") : null;
  await Promise.all([drawCharts(shown, system.charts), system.table.show(skill)]);
  // Moving the focus tells a screen reader what is new, and brings it into view.
  if (skill !== null) shown.querySelector(".skill h4").focus();
  else if (wasAsked && document.activeElement !== chooser) shown.querySelector("h3").focus();
}

// One change of address is shown at a time, so that a slow chart cannot land on a later page.
let routing = Promise.resolve();
function follow(wasAsked) {
  delete document.body.dataset.drawn;
  routing = routing.then(() => articles.length && route(wasAsked)).catch(reportError);
  return routing.then(() => { document.body.dataset.drawn = "true"; });
}

// A browser prints as soon as this handler's promises have settled, so it cannot wait for unpacking.
function showEverything() {
  return Promise.all(systems.map((system, index) => {
    build(index).table.list(Infinity);
    for (const details of articles[index].querySelectorAll("details")) details.open = true;
    return drawCharts(articles[index], system.charts);
  }));
}

addEventListener("hashchange", () => follow(true));
addEventListener("beforeprint", showEverything);
addEventListener("afterprint", () => systems.forEach((system) => system.table?.list()));
document.querySelector(".print").addEventListener("click", async () => {
  await Promise.all(data.names.map((_, index) => unpack(index)));
  await showEverything();
  print();
});
chooser?.addEventListener("change", () => {
  location.hash = address(Number(chooser.value), new URLSearchParams(location.hash.slice(1)).get("section") ?? undefined);
});
enableTables(document.querySelector(".run"), data.copies);

// The history page says where it is. Only a relative path is taken, since anyone can write an address.
const wayBack = new URLSearchParams(location.hash.slice(1)).get("history");
if (/^[\w.%~-][\w.%~/-]*history\.html$/.test(wayBack)) Object.assign(document.querySelector(".back"), { href: wayBack, hidden: false });

await follow(false);
for (const index of data.names.keys()) await unpack(index);
document.body.dataset.unpacked = "true";
