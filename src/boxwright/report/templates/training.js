// The page defines `trainingSteps` and `validationSteps`, which are rows of metrics.jsonl, and `selectedWeights`.
function drawTrainingLosses() {
  const lossKeys = [...new Set(trainingSteps.flatMap(Object.keys))].filter(key => key.endsWith("_loss"));
  const series = lossKeys.map((key, index) => ({
    name: key.replace("_loss", ""),
    color: getSeriesColor(index),
    points: trainingSteps.filter(step => key in step).map(step => [step.epoch, step[key]]),
  }));
  // The large losses of the first steps would compress the rest of the chart.
  const scaledPoints = series.flatMap(({ points }) => points.length > 10 ? points.slice(2) : points);
  const yMax = computeAxisLimit(Math.max(...scaledPoints.map(([, loss]) => loss)));
  const xMax = computeAxisLimit(Math.max(...trainingSteps.map(step => step.epoch)));
  drawLineChart(getElement("training"), series, { xLabel: "Epoch", xMax, yMax });
}

function drawValidationCurve() {
  const { curve = [], folds = [] } = Object.groupBy(validationSteps, step => step.training_stage === "fold" ? "folds" : "curve");
  const getPoints = (steps, key) => steps.filter(step => step[key] !== null).map(step => [step.seconds, step[key]]);
  const series = ["AP50", "AP"].flatMap((key, index) => [
    { name: key, color: getSeriesColor(index), points: getPoints(curve, key), hasMarkers: true },
    { name: `${key} of one fold`, color: getSeriesColor(index + 2), points: getPoints(folds, key), hasMarkers: true, hasLine: false },
  ]);
  const selectedStep = curve.find(step => step.training_stage === selectedWeights?.stage && step.training_step === selectedWeights.step);
  drawLineChart(getElement("validation"), series.filter(({ points }) => points.length), {
    xLabel: "Seconds",
    xMax: computeAxisLimit(Math.max(...validationSteps.map(step => step.seconds))),
    markerX: selectedStep?.seconds,
  });
}

function drawTrainingCharts() {
  if (trainingSteps.length) drawTrainingLosses();
  if (validationSteps.length) drawValidationCurve();
}

addEventListener("resize", drawTrainingCharts);
drawTrainingCharts();
