// Lays out each figure's graph with dagre, and draws it as SVG. Text only ever goes in through textContent.
const LINE_HEIGHT = 14;
const PADDING = 10;
const MAX_LINE_LENGTH = 28; // characters of one line; the tooltip has the rest
// The fonts are set once: reading a style between two drawings makes the browser restyle the page.
const [labelContext, detailContext] = ["--box-label", "--box-detail"].map((font) => {
  const context = document.createElement("canvas").getContext("2d");
  context.font = getComputedStyle(document.documentElement).getPropertyValue(font);
  return context;
});

function appendElement(parent, tag, attributes = {}, text = "") {
  const created = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) created.setAttribute(name, value);
  created.textContent = text;
  return parent.appendChild(created);
}

function measureBox(box) {
  // The end of a name distinguishes it from similar names.
  const label = box.label.length > MAX_LINE_LENGTH ? "…" + box.label.slice(1 - MAX_LINE_LENGTH) : box.label;
  const details = box.details.map((line) => (line.length > MAX_LINE_LENGTH ? line.slice(0, MAX_LINE_LENGTH - 1) + "…" : line));
  const widths = [label, ...details].map((line, index) => (index ? detailContext : labelContext).measureText(line).width);
  return { lines: [label, ...details], width: Math.max(...widths) + 2 * PADDING, height: widths.length * LINE_HEIGHT + PADDING };
}

function formatCurve(points) {
  const steps = points.slice(1, -1).map((point, index) => {
    const next = points[index + 2];
    return `Q${point.x},${point.y} ${(point.x + next.x) / 2},${(point.y + next.y) / 2}`;
  });
  return `M${points[0].x},${points[0].y} ${steps.join(" ")} L${points.at(-1).x},${points.at(-1).y}`;
}

function draw(figure) {
  const { boxes, edges } = JSON.parse(figure.dataset.graph);
  const graph = new dagre.graphlib.Graph().setGraph({ nodesep: 16, ranksep: 20, marginx: 4, marginy: 4 });
  boxes.forEach((box, index) => graph.setNode(String(index), measureBox(box)));
  edges.forEach((edge) => graph.setEdge(String(edge.from), String(edge.to), {}));
  dagre.layout(graph);

  const { width, height } = graph.graph();
  figure.style.flex = `1 1 ${width}px`;
  const svg = appendElement(figure, "svg", { viewBox: `0 0 ${width} ${height}`, width, role: "img" });
  for (const edge of graph.edges()) appendElement(svg, "path", { class: "edge", d: formatCurve(graph.edge(edge).points) });
  boxes.forEach((box, index) => {
    const { x, y, width, height, lines } = graph.node(String(index));
    const group = appendElement(svg, "g", { class: box.kind, transform: `translate(${x},${y - height / 2})` });
    appendElement(group, "title", {}, [box.label, ...box.details].join("\n"));
    appendElement(group, "rect", { x: -width / 2, width, height, rx: 6 });
    lines.forEach((line, row) => appendElement(group, "text", { y: (row + 1) * LINE_HEIGHT + 2, class: row ? "detail" : "" }, line));
  });
}

document.querySelectorAll("figure[data-graph]").forEach(draw);
