const CHART_HEIGHT = 250;
const TICK_COUNT = 5;

const getElement = id => document.getElementById(id);
const getSeriesColor = index => `hsl(${(220 + index * 137.5) % 360} 65% 52%)`;

function appendElement(parent, tag, attributes = {}, text = "") {
  const isSvg = tag === "svg" || parent instanceof SVGElement;
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// Return an axis limit of at least `value` that gives round tick labels.
function computeAxisLimit(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value / TICK_COUNT || 1));
  const step = [1, 2, 4, 5, 10].find(candidate => TICK_COUNT * candidate * magnitude >= value);
  return TICK_COUNT * step * magnitude;
}

// A series is {name, points, color, isDimmed, hasMarkers, hasLine}. Its line breaks wherever x decreases.
function drawLineChart(container, series, { xLabel, xMax = 1, yMax = 1, markerX }) {
  container.replaceChildren();
  const width = container.clientWidth;
  const svg = appendElement(container, "svg", { class: "chart", viewBox: `0 0 ${width} ${CHART_HEIGHT}` });
  const scaleX = x => 36 + (width - 50) * x / xMax;
  const scaleY = y => CHART_HEIGHT - 40 - (CHART_HEIGHT - 50) * Math.min(y / yMax, 1);
  for (let tick = 0; tick <= TICK_COUNT; tick++) {
    const x = Number((xMax * tick / TICK_COUNT).toPrecision(3));
    const y = Number((yMax * tick / TICK_COUNT).toPrecision(3));
    appendElement(svg, "line", { class: "gridline", x1: scaleX(0), x2: scaleX(xMax), y1: scaleY(y), y2: scaleY(y) });
    appendElement(svg, "text", { x: 30, y: scaleY(y) + 4, "text-anchor": "end" }, y);
    appendElement(svg, "text", { x: scaleX(x), y: CHART_HEIGHT - 22, "text-anchor": "middle" }, x);
  }
  appendElement(svg, "text", { x: scaleX(xMax / 2), y: CHART_HEIGHT - 4, "text-anchor": "middle" }, xLabel);
  const legend = appendElement(container, "p", { class: "legend" });
  for (const { name, points, color, isDimmed, hasMarkers, hasLine = true } of series) {
    if (hasLine && points.length) {
      const commands = points.map(([x, y], index) => {
        const command = index === 0 || x < points[index - 1][0] ? "M" : "L";
        return `${command}${scaleX(x).toFixed(1)},${scaleY(y).toFixed(1)}`;
      });
      const path = appendElement(svg, "path", { d: commands.join(""), stroke: color, opacity: isDimmed ? 0.15 : 1 });
      appendElement(path, "title", {}, name);
    }
    for (const [x, y] of hasMarkers ? points : []) {
      const marker = appendElement(svg, "circle", { cx: scaleX(x), cy: scaleY(y), r: 3.5, fill: color });
      appendElement(marker, "title", {}, `${name}: ${y.toFixed(3)}`);
    }
    if (!isDimmed) appendElement(legend, "span", { class: "key", style: `--color: ${color}` }, name);
  }
  if (markerX !== undefined) {
    const x = scaleX(markerX);
    appendElement(svg, "line", { x1: x, x2: x, y1: scaleY(0), y2: scaleY(yMax), stroke: "currentColor", "stroke-dasharray": 4 });
  }
}
