// The page defines `analysis`. Its lists by step have values at the thresholds 0, 0.01, ..., 1, then at the default ones.
const DEFAULT_STEP = 101;
const MAX_PLOTTED_CLASSES = 24;
const LIST_PAGE_SIZE = 100;

const { classNames, thresholds, classCurves } = analysis;
const hasClassThresholds = new Set(thresholds).size > 1;
const thresholdSlider = getElement("threshold");
const classTable = getElement("classes");
const state = { step: DEFAULT_STEP, label: null, section: "false-positives", listLength: LIST_PAGE_SIZE };

const formatPercent = value => isFinite(value) ? `${Math.round(100 * value)}%` : "–";
const getCurve = () => state.label === null ? analysis.overallCurve : classCurves[state.label];

// Return the threshold in use, or undefined if the selected classes have different ones.
function getThreshold() {
  if (state.step !== DEFAULT_STEP) return state.step / 100;
  return state.label === null && hasClassThresholds ? undefined : thresholds[state.label ?? 0];
}

function computeOperatingPoint(curve, step = state.step) {
  const truePositives = curve.true_positive_counts[step];
  const predictions = curve.prediction_counts[step];
  return {
    truePositives,
    falsePositives: predictions - truePositives,
    falseNegatives: curve.object_count - truePositives,
    precision: truePositives / predictions,
    recall: truePositives / curve.object_count,
    f1: 2 * truePositives / (predictions + curve.object_count),
  };
}

function renderThreshold() {
  const threshold = getThreshold();
  const isPerClass = threshold === undefined;
  thresholdSlider.classList.toggle("unused", isPerClass);
  thresholdSlider.value = isPerClass ? thresholdSlider.defaultValue : Math.round(100 * threshold);
  thresholdSlider.ariaValueText = isPerClass ? "per class" : threshold.toFixed(3).replace(/0$/, "");
  getElement("threshold-value").value = thresholdSlider.ariaValueText;
  getElement("reset").disabled = state.step === DEFAULT_STEP;
  const isClassThreshold = hasClassThresholds && state.step === DEFAULT_STEP;
  const text = `a score threshold of ${thresholdSlider.ariaValueText}`;
  const perClassText = "each class’s own score threshold";
  for (const element of document.querySelectorAll(".selection-threshold")) element.textContent = isPerClass ? perClassText : text;
  for (const element of document.querySelectorAll(".overall-threshold")) element.textContent = isClassThreshold ? perClassText : text;
}

function renderHeadline() {
  const { truePositives, falsePositives, precision, recall, f1 } = computeOperatingPoint(getCurve());
  getElement("subject").textContent = state.label === null ? "objects" : `“${classNames[state.label]}” objects`;
  getElement("recall").textContent = formatPercent(recall);
  getElement("precision").textContent = formatPercent(precision);
  getElement("operating-point").textContent = `Detects ${truePositives} of ${getCurve().object_count} (${formatPercent(recall)}), `
    + `with ${falsePositives} false positives. F1 ${(f1 || 0).toFixed(2)}.`;
}

function drawThresholdChart() {
  const operatingPoints = Array.from({ length: DEFAULT_STEP }, (_, step) => computeOperatingPoint(getCurve(), step));
  const series = ["Precision", "Recall", "F1"].map((name, index) => ({
    name,
    color: getSeriesColor(index),
    points: operatingPoints.map((point, step) => [step / 100, point[name.toLowerCase()]]).filter(([, value]) => isFinite(value)),
  }));
  drawLineChart(getElement("by-threshold"), series, { xLabel: "Score threshold", markerX: getThreshold() });
}

function drawPrecisionRecallChart() {
  const labels = [...classCurves.keys()].filter(label => classCurves[label].object_count);
  const series = labels.filter((label, index) => index < MAX_PLOTTED_CLASSES || label === state.label).map(label => {
    const { precisions } = classCurves[label];
    return {
      name: classNames[label],
      color: getSeriesColor(label),
      isDimmed: state.label !== null && label !== state.label,
      points: precisions.map((value, step) => [step / 100, value]).filter((_, step) => step === 0 || precisions[step - 1] > 0),
    };
  });
  drawLineChart(getElement("by-recall"), series, { xLabel: "Recall" });
}

function renderClassTable() {
  for (const row of classTable.tBodies[0].rows) {
    const point = computeOperatingPoint(classCurves[row.dataset.label]);
    for (const cell of row.querySelectorAll("[data-metric]")) {
      const value = point[cell.dataset.metric];
      cell.textContent = isFinite(value) ? value.toFixed(3) : "–";
    }
  }
  sortClassTable();
}

// Undefined values come last in both directions.
function sortClassTable() {
  const header = classTable.querySelector("th[aria-sort]");
  if (!header) return;
  const direction = header.ariaSort === "ascending" ? 1 : -1;
  const getText = row => row.cells[header.cellIndex].textContent;
  const compareNames = (a, b) => direction * a.localeCompare(b, undefined, { numeric: true });
  const compareNumbers = (a, b) => isNaN(a) - isNaN(b) || direction * (a - b) || 0;
  const compare = header.cellIndex === 0 ? compareNames : compareNumbers;
  const body = classTable.tBodies[0];
  body.append(...[...body.rows].sort((a, b) => compare(getText(a), getText(b))));
}

function toggleSortColumn(header) {
  const direction = header.ariaSort === "ascending" ? "descending" : "ascending";
  for (const cell of header.parentElement.cells) cell.ariaSort = cell === header ? direction : null;
  sortClassTable();
}

function renderConfusionMatrix() {
  const tableRows = getElement("matrix").tBodies[0].rows;
  for (const [rowIndex, counts] of analysis.confusionMatrices[state.step].entries()) {
    const total = Math.max(counts.reduce((sum, count) => sum + count), 1);
    for (const [columnIndex, cell] of tableRows[rowIndex].querySelectorAll("td").entries()) {
      cell.textContent = counts[columnIndex] || "";
      cell.style.setProperty("--fraction", (counts[columnIndex] / total) ** 0.6);
    }
  }
}

function countErrors() {
  const { falsePositives, falseNegatives } = computeOperatingPoint(getCurve());
  const counts = analysis.annotationErrorCounts;
  return {
    "false-positives": falsePositives,
    "false-negatives": falseNegatives,
    "annotation-errors": state.label === null ? counts.reduce((sum, count) => sum + count, 0) : counts[state.label],
  };
}

function isErrorSelected([, label, , , , firstStep, stopStep, isDefaultError]) {
  const isError = state.step === DEFAULT_STEP ? isDefaultError : firstStep <= state.step && state.step < stopStep;
  return isError && (state.label === null || label === state.label);
}

function renderErrorList(rows) {
  const body = getElement("error-list").tBodies[0];
  body.replaceChildren();
  for (const [imageIndex, label, descriptionIndex, score, box] of rows.slice(0, state.listLength)) {
    const tableRow = body.insertRow();
    const texts = [analysis.imagePaths[imageIndex], classNames[label], analysis.descriptions[descriptionIndex], score?.toFixed(3), box.join(", ")];
    for (const text of texts) tableRow.insertCell().textContent = text ?? "–";
  }
  getElement("error-list").hidden = !rows.length;
  getElement("show-more").hidden = rows.length <= state.listLength;
}

function renderGallery() {
  const counts = countErrors();
  for (const button of document.querySelectorAll("button[data-section]")) {
    button.ariaPressed = button.dataset.section === state.section;
    button.lastElementChild.textContent = counts[button.dataset.section];
  }
  for (const note of document.querySelectorAll("p[data-section]")) note.hidden = note.dataset.section !== state.section;
  const rows = analysis.errorRows[state.section];
  const croppedRows = new Set();
  for (const figure of document.querySelectorAll("figure")) {
    const row = rows[figure.dataset.row];
    figure.hidden = figure.dataset.section !== state.section || !isErrorSelected(row);
    if (!figure.hidden) croppedRows.add(row);
  }
  const otherRows = rows.filter(row => isErrorSelected(row) && !croppedRows.has(row));
  const total = counts[state.section];
  const omittedCount = total - croppedRows.size - otherRows.length;
  const sentences = [total ? `Crops of ${croppedRows.size} of ${total}.` : "None."];
  if (otherRows.length) sentences.push(`The table below them lists ${otherRows.length} more.`);
  if (omittedCount) sentences.push(`${omittedCount} are omitted to keep the report small.`);
  getElement("gallery-summary").textContent = sentences.join(" ");
  renderErrorList(otherRows);
}

function drawCharts() {
  drawThresholdChart();
  drawPrecisionRecallChart();
}

function updateState(changes) {
  Object.assign(state, { listLength: LIST_PAGE_SIZE }, changes);
  renderThreshold();
  renderHeadline();
  drawCharts();
  renderClassTable();
  renderConfusionMatrix();
  renderGallery();
}

thresholdSlider.addEventListener("input", () => updateState({ step: thresholdSlider.valueAsNumber }));
getElement("reset").addEventListener("click", () => updateState({ step: DEFAULT_STEP }));
getElement("class-filter").addEventListener("change", ({ target }) => {
  updateState({ label: target.selectedIndex ? target.selectedIndex - 1 : null });
});
getElement("show-more").addEventListener("click", () => updateState({ listLength: 4 * state.listLength }));
for (const button of document.querySelectorAll("button[data-section]")) {
  button.addEventListener("click", () => updateState({ section: button.dataset.section }));
}
for (const header of classTable.tHead.rows[0].cells) header.addEventListener("click", () => toggleSortColumn(header));
addEventListener("resize", drawCharts);
updateState({});
