// The page defines `colors`, `classes`, `modelThresholds` (one for each class), `modelIou` and `maxUploadBytes`.
const CANVAS_LONG_SIDE = 1600;
const TIFF_NAME_PATTERN = /\.(tiff?|btf|tf8)$/i;

const getElement = id => document.getElementById(id);
const getColor = index => colors[index % colors.length];
const getClassColor = label => getColor(classes.indexOf(label));

const canvas = getElement("canvas");
const scoreSlider = getElement("score");
const iouSlider = getElement("iou");
const decodeOptionsForm = getElement("decode-options");
const hasClassThresholds = new Set(modelThresholds).size > 1;
let scoreOverride = null;  // null until its slider moves: the model's own value applies
let iouOverride = null;
let upload = null;  // {file, decodeOptions, preview, result, error}. A response updates only the upload that it is for.
let isRequestPending = false;
let isResultStale = false;

const getScoreThreshold = label => scoreOverride ?? modelThresholds[classes.indexOf(label)];
const formatThreshold = value => value.toFixed(3).replace(/0$/, "");

function createSpan(className, textContent) {
  return Object.assign(document.createElement("span"), { className, textContent });
}

function setStatus(text, className = "muted") {
  getElement("status").replaceChildren(createSpan(className, text));
}

function openFile(file) {
  if (!file) return;
  if (file !== upload?.file) decodeOptionsForm.reset();
  decodeOptionsForm.hidden = !TIFF_NAME_PATTERN.test(file.name);
  upload = { file, decodeOptions: Object.fromEntries(new FormData(decodeOptionsForm)) };
  requestDetections();
}

async function postFile(route, file, parameters) {
  if (file.size > maxUploadBytes) throw new Error(`The file is over the limit of ${maxUploadBytes / 2 ** 20} MiB.`);
  const body = new FormData();
  body.set("file", file);
  for (const [name, value] of Object.entries(parameters)) body.set(name, value);
  const response = await fetch(route, { method: "POST", body }).catch(() => {
    throw new Error("The upload failed. Check that the server is running, and choose the file again.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: `The server responded with status ${response.status}.` }));
  throw new Error(Array.isArray(detail) ? detail.map(({ loc, msg }) => `${loc[1]}: ${msg}.`).join(" ") : detail);
}

async function updateUpload(target) {
  const { file, decodeOptions } = target;
  const score = Math.min(scoreSlider.min, ...modelThresholds);
  try {
    const response = await postFile("detect", file, { ...decodeOptions, score, iou: iouOverride ?? modelIou });
    const result = { ...await response.json(), image: file.name };
    target.preview ??= await createImageBitmap(await (await postFile("preview", file, decodeOptions)).blob());
    Object.assign(target, { result, error: null });
  } catch ({ message }) {
    Object.assign(target, { result: null, error: message.includes(file.name) ? message : `${file.name}: ${message}` });
  }
}

// The score slider filters locally. Other changes need a request, and those made during a request are coalesced.
async function requestDetections() {
  isResultStale = Boolean(upload);
  renderPage();
  if (isRequestPending) return;
  isRequestPending = true;
  while (isResultStale) {
    isResultStale = false;
    await updateUpload(upload);
  }
  isRequestPending = false;
  renderPage();
}

function filterDetections() {
  return upload.result.detections.filter(({ label, score }) => score >= getScoreThreshold(label));
}

// COCO's compressed RLE: column-major run lengths, each relative to the run before last, at five bits per character.
function decodeRunLengths(text) {
  const runLengths = [];
  let position = 0;
  while (position < text.length) {
    let value = 0;
    let shift = 0;
    let code;
    do {
      code = text.charCodeAt(position++) - 48;
      value |= (code & 31) << shift;
      shift += 5;
    } while (code & 32);
    if (code & 16) value |= -1 << shift;
    runLengths.push(value + (runLengths.length > 2 ? runLengths.at(-2) : 0));
  }
  return runLengths;
}

function buildMaskPath({ size: [height], counts }) {
  const path = new Path2D();
  let runEnd = 0;
  for (const [runIndex, runLength] of decodeRunLengths(counts).entries()) {
    let start = runEnd;
    runEnd += runLength;
    const isForeground = runIndex % 2 === 1;
    while (isForeground && start < runEnd) {
      const length = Math.min(runEnd - start, height - start % height);
      path.rect(Math.floor(start / height), start % height, 1, length);
      start += length;
    }
  }
  return path;
}

function drawMasks(context, detections, scale) {
  context.save();
  context.scale(scale, scale);
  context.globalAlpha = 0.45;
  for (const [index, { mask }] of detections.entries()) {
    context.fillStyle = getColor(index);
    if (mask) context.fill(buildMaskPath(mask));
  }
  context.restore();
}

function drawBoxes(context, detections, scale) {
  const cssPixel = canvas.width / canvas.clientWidth;  // Text and lines keep their size on the screen.
  const captionHeight = 18 * cssPixel;
  Object.assign(context, { lineWidth: 2 * cssPixel, font: `600 ${13 * cssPixel}px system-ui`, textBaseline: "middle" });
  for (const { label, box } of detections.toReversed()) {
    const [left, top, right, bottom] = box.map(value => value * scale);
    context.strokeStyle = getClassColor(label);
    context.strokeRect(left, top, right - left, bottom - top);
  }
  const drawnCaptions = [];
  for (const { label, score, box } of detections) {
    const [left, top, , bottom] = box.map(value => value * scale);
    const caption = `${label} ${score.toFixed(2)}`;
    const captionWidth = context.measureText(caption).width + 8 * cssPixel;
    const captionLeft = Math.min(left, canvas.width - captionWidth);
    const isUnoccupied = y => drawnCaptions.every(other =>
      Math.abs(other.top - y) > 0.9 * captionHeight || other.right < captionLeft || other.left > captionLeft + captionWidth);
    const captionTop = [Math.max(top - captionHeight, 0), top, bottom - captionHeight].find(isUnoccupied);
    if (captionTop === undefined) continue;  // It would cover the caption of a higher-scoring detection.
    drawnCaptions.push({ left: captionLeft, right: captionLeft + captionWidth, top: captionTop });
    context.fillStyle = getClassColor(label);
    context.fillRect(captionLeft - cssPixel, captionTop, captionWidth, captionHeight);
    context.fillStyle = "#000";
    context.fillText(caption, captionLeft + 3 * cssPixel, captionTop + captionHeight / 2);
  }
}

function showClassCounts(detections) {
  setStatus(detections.length ? `${upload.file.name}:` : `${upload.file.name}: no detections`);
  for (const [label, classDetections] of Map.groupBy(detections, detection => detection.label)) {
    const thresholdText = hasClassThresholds ? ` (score ≥ ${formatThreshold(getScoreThreshold(label))})` : "";
    const legendEntry = createSpan("key", `${classDetections.length} ${label}${thresholdText}`);
    legendEntry.style.setProperty("--color", getClassColor(label));
    getElement("status").append(legendEntry);
  }
}

function renderSlider(slider, value) {
  slider.classList.toggle("unused", value === null);
  slider.value = value ?? slider.defaultValue;
  slider.ariaValueText = value === null ? "per class" : formatThreshold(value);
  slider.nextElementSibling.value = slider.ariaValueText;
}

function renderControls() {
  renderSlider(scoreSlider, scoreOverride ?? (hasClassThresholds ? null : modelThresholds[0]));
  renderSlider(iouSlider, iouOverride ?? modelIou);
  getElement("reset").disabled = scoreOverride === null && iouOverride === null;
  const isResultCurrent = Boolean(upload?.result) && !isRequestPending && !isResultStale;
  getElement("save-json").disabled = !isResultCurrent;
  getElement("save-image").disabled = !isResultCurrent;
}

function renderResult({ result, preview }) {
  const detections = filterDetections();
  showClassCounts(detections);
  const scale = CANVAS_LONG_SIDE / Math.max(result.width, result.height);
  canvas.width = Math.max(Math.round(result.width * scale), 1);
  canvas.height = Math.max(Math.round(result.height * scale), 1);
  const context = canvas.getContext("2d");
  context.drawImage(preview, 0, 0, canvas.width, canvas.height);
  drawMasks(context, detections, scale);
  drawBoxes(context, detections, scale);
}

function renderPage() {
  renderControls();
  canvas.hidden = !upload?.result;
  getElement("drop").hidden = !canvas.hidden;
  if (upload?.result) renderResult(upload);
  else if (upload?.error) setStatus(upload.error, "error");
  else if (upload) setStatus(`Detecting objects in ${upload.file.name}…`);
}

function downloadBlob(blob, fileName) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: fileName });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

getElement("file").addEventListener("change", ({ target }) => {
  openFile(target.files[0]);
  target.value = "";  // Otherwise choosing the same file again fires no event.
});
getElement("choose-file").addEventListener("click", () => getElement("file").click());
decodeOptionsForm.addEventListener("change", () => openFile(upload.file));
scoreSlider.addEventListener("input", () => {
  scoreOverride = scoreSlider.valueAsNumber;
  renderPage();
});
iouSlider.addEventListener("input", () => {
  iouOverride = iouSlider.valueAsNumber;
  requestDetections();
});
getElement("reset").addEventListener("click", () => {
  scoreOverride = null;
  iouOverride = null;
  requestDetections();
});
getElement("save-json").addEventListener("click", () => {
  const text = JSON.stringify({ ...upload.result, detections: filterDetections() });
  downloadBlob(new Blob([text]), `${upload.file.name}.json`);
});
getElement("save-image").addEventListener("click", () => {
  const fileName = `${upload.file.name}.detected.jpg`;  // `upload` may change before the callback runs.
  canvas.toBlob(blob => downloadBlob(blob, fileName), "image/jpeg", 0.92);
});
for (const eventName of ["dragover", "dragleave", "drop"]) {
  addEventListener(eventName, event => {
    event.preventDefault();
    document.body.classList.toggle("dragging", eventName === "dragover");
    if (eventName === "drop") openFile(event.dataTransfer.files[0]);
  });
}
addEventListener("resize", renderPage);
renderPage();
