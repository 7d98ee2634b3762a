// The table of skills, and one skill's curves. Text goes in through textContent alone, so a name is never read as markup.

const SKILLS_AT_ONCE = 50;

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

class Skills {
  // `linkTo` gives the address of a skill, or with no name that of the table.
  constructor(section, skills, linkTo) {
    Object.assign(this, { section, skills, linkTo, rows: [...skills.rows], limit: SKILLS_AT_ONCE });
    this.search = section.querySelector(".filters input");
    this.flag = section.querySelector(".filters select");
    this.table = section.querySelector("[data-name=skills]");
    for (const [filter, event] of [[this.search, "input"], [this.flag, "change"]]) {
      filter.addEventListener(event, () => {
        this.limit = SKILLS_AT_ONCE;
        this.list();
        // The skill that was open may not be among those that match.
        if (!section.querySelector(".skill").hidden) {
          history.replaceState(null, "", linkTo());
          this.show(null);
        }
      });
    }
    section.querySelector(".more").addEventListener("click", () => {
      this.limit *= 4;
      this.list();
    });
    this.table.tHead.addEventListener("click", ({ target }) => {
      if (target.dataset.sort === undefined) return;
      const [column, compare] = sortBy(target);
      this.rows.sort((one, other) => compare(one[column], other[column]));
      this.list();
    });
    this.list();
  }

  list(limit = this.limit) {
    const wanted = this.search.value.trim().toLowerCase();
    const matches = this.rows.filter((row) => row[0].toLowerCase().includes(wanted) && row.at(-1).includes(this.flag.value));
    const lines = document.createDocumentFragment();
    for (const [name, ...cells] of matches.slice(0, limit)) {
      const heading = Object.assign(element("th", ""), { scope: "row" });
      heading.append(Object.assign(element("a", name), { href: this.linkTo(name) }));
      lines.appendChild(element("tr", "")).append(heading, ...cells.map((cell) => element("td", cell)));
    }
    this.table.tBodies[0].replaceChildren(lines);
    const count = `${Math.min(limit, matches.length)} of ${matches.length} shown.`;
    this.section.querySelector(".count").textContent = matches.length ? count : "No skill matches.";
    this.section.querySelector(".more").hidden = matches.length <= limit;
  }

  async show(name) {
    const panel = this.section.querySelector(".skill");
    panel.hidden = name === null;
    if (panel.hidden) return;
    const index = this.skills.rows.findIndex((row) => row[0] === name);
    const details = this.skills.details[index] ?? { learning: [], auc: [], parameters: [] };
    panel.querySelector("h4").textContent = name;
    panel.querySelector(".close").href = this.linkTo();
    panel.querySelector(".skill-facts").textContent = this.facts(this.skills.rows[index]);
    panel.querySelector(".parameters").replaceChildren(...this.parameters(details.parameters));
    const charts = {
      learning_curve: [this.skills.learningChart, this.learningRecords(details.learning)],
      skill_auc: [this.skills.aucChart, this.aucRecords(details.auc)],
    };
    for (const figure of panel.querySelectorAll("figure")) {
      const [spec, values] = charts[figure.dataset.chart];
      figure.hidden = !values.length;
      if (values.length) await draw(figure, { ...spec, title: `${name}: ${spec.title}`, data: { values } });
    }
  }

  facts(row) {
    if (!row) return "This page has no such skill.";
    const [, students, early, late, flags] = row;
    return `${students} students. Right early: ${early}. Right late: ${late}.${flags ? ` Flags: ${flags}.` : ""}`;
  }

  parameters(fitted) {
    return [...Map.groupBy(fitted, ([model]) => model)].map(([model, own]) => {
      const values = own.map(([, name, value, isOnBound]) => `${name} ${value}${isOnBound ? " (on its bound)" : ""}`);
      return element("li", `${model}: ${values.join(", ")}`);
    });
  }

  // The two lists of numbers are laid out as `skill_details` in skills.py says.
  learningRecords(numbers) {
    const { models } = this.skills;
    return chunks(numbers, 5 + models.length).flatMap(([x, students, ...shares]) => {
      const [value, low, high, ...predicted] = shares.map(share);
      return [{ x, students, value, low, high }, ...models.map((model, k) => ({ x, model, value: predicted[k] }))];
    });
  }

  aucRecords(numbers) {
    const { models, opportunities } = this.skills;
    return chunks(numbers.map(share), 3).map(([value, low, high], k) => {
      const model = models[Math.floor(k / opportunities.length)];
      return { model, x: opportunities[k % opportunities.length], value, low, high };
    });
  }
}

function share(thousandths) {
  return thousandths < 0 ? null : thousandths / 1000;
}

function chunks(values, size) {
  return Array.from({ length: values.length / size }, (_, k) => values.slice(k * size, (k + 1) * size));
}
