"use strict";

// More rows than this would be thinner than a pixel, so an even sample stands for those in view.
const MOST_DRAWN_ROWS = 400;
const MOST_TICKS = 44;
const ROWS_AROUND_A_FIND = 12;
const TAP_PIXELS = 6;
const NARROW_PIXELS = 560;
const HIGHLIGHT = {
  name: "found", type: "rect", layer: "below", xref: "x domain", x0: 0, x1: 1,
  fillcolor: "rgba(240, 228, 66, 0.45)", line: { color: "#1c2430", width: 1 },
};
const BY_FINGER = matchMedia("(pointer: coarse)").matches;

async function draw(plot, data, layout) {
  // A finger that drags across a chart scrolls the page, unless a tool has just been tapped.
  await Plotly.newPlot(plot, data, { ...layout, dragmode: BY_FINGER ? false : "zoom" }, {
    responsive: true,
    displaylogo: false,
    displayModeBar: BY_FINGER || "hover",
    showTips: false,
    // A tap is followed by a click that the browser makes up, and Plotly would count both.
    doubleClick: BY_FINGER ? false : "reset",
    modeBarButtons: [["zoom2d", "pan2d", "zoomOut2d", "resetScale2d", "toImage"]],
  });
  plot.on("plotly_relayout", (change) => {
    if (BY_FINGER && plot.layout.dragmode && !("dragmode" in change)) Plotly.relayout(plot, { dragmode: false });
  });
  // Plotly opens a tooltip wherever a finger lands, even one that goes on to swipe.
  let landed = null;
  let swiped = false;
  const passively = { capture: true, passive: true };
  plot.addEventListener("touchstart", ({ touches: [touch] }) => {
    [landed, swiped] = [touch, false];
    plot.classList.remove("swiped");
  }, passively);
  plot.addEventListener("touchmove", ({ touches: [touch] }) => {
    swiped ||= Math.hypot(touch.screenX - landed.screenX, touch.screenY - landed.screenY) > TAP_PIXELS;
    plot.classList.toggle("swiped", swiped);
  }, passively);
  plot.addEventListener("touchend", () => swiped && setTimeout(() => Plotly.Fx.unhover(plot)), passively);
  plot.addEventListener("pointermove", ({ pointerType }) => pointerType === "mouse" && plot.classList.remove("swiped"));
  // With a view box, the style sheet can scale a chart down for paper.
  const allowScaling = () => plot.querySelectorAll(".main-svg").forEach((svg) => {
    svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
  });
  allowScaling();
  plot.on("plotly_afterplot", allowScaling);
}

function sample(items, most) {
  if (items.length <= most) return items;
  const stride = (items.length - 1) / (most - 1);
  return Array.from({ length: most }, (_, place) => items[Math.round(place * stride)]);
}

// The coordinates of one series of a timeline, for the rows in view.
function fill({ name, type, marker }, inView, path) {
  const critical = sample(inView.filter((row) => row.step !== null), MOST_TICKS);
  const drawn = [...new Set([...sample(inView, MOST_DRAWN_ROWS), ...critical])];
  const at = (rows) => ({ y: rows.map((row) => row.place), hovertext: rows.map((row) => row.tip), hoverinfo: "text" });
  if (type === "bar") {
    const spans = drawn.flatMap((row) => row.spans.map((span) => [row, ...span])).filter(([, stage]) => stage === name);
    return {
      ...at(spans.map(([row]) => row)),
      base: spans.map(([, , began]) => began),
      x: spans.map(([, , began, ended]) => ended - began),
      width: inView.length <= 150 ? 0.72 : (1.15 * inView.length) / drawn.length,
    };
  }
  if (name === "path") { // It runs along each of its ops from ready to settled, and then drops to the next.
    const x = path.flatMap((row) => [row.ready, row.end]);
    return { mode: "lines", x, y: path.flatMap((row) => [row.place, row.place]) };
  }
  const rows = name === "critical" ? critical : sample(inView.filter((row) => row.status === name), MOST_DRAWN_ROWS);
  const size = inView.length <= MOST_TICKS ? 9 : { retired: 2, squashed: 4 }[name] ?? 8;
  return { ...at(rows), x: rows.map((row) => row.end), marker: { ...marker, size } };
}

async function drawTimeline(figure, plot, data, layout, table) {
  const rows = table.map(([label, times, ticks, tip, status, step, spans], place) => {
    const tick = ticks[Number(plot.clientWidth < NARROW_PIXELS)];
    const ready = spans[0]?.[0] === "blocked" ? spans[0][2] : 0;
    const end = spans.at(-1)?.[2] ?? 0;
    return { label, times, tip, status, step, spans, place, ready, end, tick: step === null ? tick : `<b>${tick}</b>` };
  });
  const path = rows.filter((row) => row.step !== null).sort((one, other) => one.step - other.step);

  function view(layout) {
    const [bottom, top] = layout.yaxis.range;
    const inView = rows.slice(Math.max(0, Math.ceil(top - 0.3)), Math.max(0, Math.floor(bottom + 0.3) + 1));
    const ticked = inView.length <= MOST_TICKS ? inView : sample(inView, 20);
    const ticks = { tickvals: ticked.map((row) => row.place), ticktext: ticked.map((row) => row.tick) };
    const filled = data.map((series) => ({ ...series, ...fill(series, inView, path) }));
    return [filled, { ...layout, yaxis: { ...layout.yaxis, ...ticks } }];
  }

  const whole = { x: [...layout.xaxis.range], y: [...layout.yaxis.range] };
  let shown = String(whole.y);
  await draw(plot, ...view(layout));
  plot.on("plotly_relayout", () => {
    if (String(plot.layout.yaxis.range) === shown) return;
    shown = String(plot.layout.yaxis.range);
    Plotly.react(plot, ...view(plot.layout));
  });
  if (rows.length > 1) offerSearch(figure.querySelector(".finder"), plot, rows, whole);
}

// Typing goes to the first op whose label holds the text, and Enter to the next. With no text, the whole run shows.
function offerSearch(finder, plot, rows, whole) {
  const input = finder.querySelector("input");
  const output = finder.querySelector("output");
  const crowded = rows.length > MOST_TICKS;
  const hint = crowded ? "Zoom in to see each op." : "";
  const shapes = [...plot.layout.shapes];
  const plain = (text) => text.trim().replace(/\s+/g, " ").toLowerCase();
  let turn = 0;

  function show(message, place) {
    const near = (distance) => [place + distance, place - distance];
    const found = place !== undefined;
    const [y0, y1] = near(0.5);
    const band = { ...HIGHLIGHT, y0, y1 };
    output.textContent = message;
    Plotly.relayout(plot, {
      shapes: found ? [...shapes, band] : [...shapes],
      "xaxis.range": [...whole.x],
      "yaxis.range": found && crowded ? near(ROWS_AROUND_A_FIND + 0.5) : [...whole.y],
    });
  }

  function find() {
    const wanted = plain(input.value);
    if (!wanted) return show(hint);
    const found = rows.filter((row) => plain(row.label).includes(wanted));
    if (!found.length) return show("No such op is shown.");
    const which = turn % found.length;
    const { label, times, place } = found[which];
    show(`${label} (${which + 1} of ${found.length})${times && `: ${times}`}`, place);
  }

  output.textContent = hint;
  input.addEventListener("input", () => { turn = 0; find(); });
  input.addEventListener("keydown", ({ key }) => { if (key === "Enter") { turn += 1; find(); } });
}

async function drawAll() {
  for (const figure of document.querySelectorAll("figure")) {
    const { data, layout, rows } = JSON.parse(figure.querySelector("script").textContent);
    const plot = figure.querySelector(".plot");
    await (rows.length ? drawTimeline(figure, plot, data, layout, rows) : draw(plot, data, layout));
  }
  document.body.dataset.drawn = "true";
}

drawAll();
