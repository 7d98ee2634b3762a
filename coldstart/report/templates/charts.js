// Drawing Vega-Lite charts, and saving them.

const WIDTH_WHEN_HIDDEN = 420;

function download(name, content) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(content);
  link.download = name;
  link.click();
}

async function draw(figure, spec) {
  const element = figure.querySelector(".chart");
  const width = element.clientWidth || WIDTH_WHEN_HIDDEN;
  const fitted = { ...spec, title: { text: spec.title, limit: width - 10 }, width, autosize: { type: "fit-x", contains: "padding" } };
  figure.drawn?.finalize();
  figure.drawn = await vegaEmbed(element, fitted, { actions: false, renderer: "svg" });
}

// Those under `root` that have a spec, and have not been drawn yet.
async function drawCharts(root, specs) {
  for (const figure of root.querySelectorAll("[data-chart]")) {
    const spec = specs[figure.dataset.chart];
    if (spec) await (figure.drawing ??= draw(figure, spec));
  }
}

document.addEventListener("click", async ({ target }) => {
  const kind = target.dataset?.save;
  if (!kind) return;
  const figure = target.closest("figure");
  const view = figure.drawn.view;
  const content = kind === "svg"
    ? new Blob([await view.toSVG()], { type: "image/svg+xml" })
    : await view.toCanvas(2).then((canvas) => new Promise((resolve) => canvas.toBlob(resolve)));
  download(`${figure.dataset.chart}.${kind}`, content);
});
