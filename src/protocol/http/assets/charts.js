// Line charts of the most recent samples, and the units that format their values.

export const MAX_SAMPLES = 60;
const WIDTH = 400;
const HEIGHT = 160;
// The edges of the plot area.
const LEFT = 48;
const TOP = 8;
const BOTTOM = 140;

/** @typedef {{ base: number, format: (value: number) => string, axisMax?: number }} Unit */
/** @typedef {{ color: string, isLimit?: boolean, values: number[] }} Line A missing sample is NaN in `values`. */

/**
 * Creates a unit in which `suffixes[i]` represents `baseUnit * base ** i`.
 * @param {number} base @param {string[]} suffixes @param {number} [baseUnit] @returns {Unit}
 */
function createUnit(base, suffixes, baseUnit = 1) {
  /** @param {number} value */
  function formatValue(value) {
    const power = Math.min(Math.max(Math.floor(Math.log(value / baseUnit) / Math.log(base) + 1e-9), 0), suffixes.length - 1);
    return Number.isNaN(value) ? "–" : `${Number((value / baseUnit / base ** power).toPrecision(3))}${suffixes[power]}`;
  }
  return { base, format: formatValue };
}

export const COUNT = createUnit(1000, ["", "k", "M", "G"]);
export const BYTES = createUnit(1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
export const SECONDS = createUnit(1000, [" ns", " µs", " ms", " s"], 1e-9);
export const PERCENT = { ...createUnit(1000, ["%"], 0.01), axisMax: 1 };

/** Rounds `maxValue` up to the y-axis maximum, unless `unit` fixes one. @param {number} maxValue @param {Unit} unit @returns {number} */
function computeAxisMax(maxValue, { base, axisMax }) {
  const [radix, steps] = base === 1024 ? [2, [1, 1.5, 2]] : [10, [1, 2, 4, 6, 8, 10]];
  const power = radix ** Math.floor(Math.log(maxValue || 1) / Math.log(radix));
  return axisMax ?? power * (steps.find((step) => step * power >= maxValue) ?? radix);
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {...(Node | string)} children */
function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, String(value)));
  element.append(...children);
  return element;
}

/** @param {Line[]} lines @param {Unit} unit @returns {SVGElement} */
export function renderChart(lines, unit) {
  const axisMax = computeAxisMax(Math.max(0, ...lines.flatMap((line) => line.values).filter(Number.isFinite)), unit);
  /** @type {(age: number) => number} */
  const scaleX = (age) => WIDTH - 1 - (age * (WIDTH - 1 - LEFT)) / (MAX_SAMPLES - 1);
  /** @type {(value: number) => number} */
  const scaleY = (value) => BOTTOM - (value / axisMax) * (BOTTOM - TOP);

  const grid = [0, axisMax / 2, axisMax].flatMap((value) => [
    createSvgElement("line", { x1: LEFT, x2: WIDTH, y1: scaleY(value), y2: scaleY(value) }),
    createSvgElement("text", { x: LEFT - 7, y: scaleY(value) + 3, "text-anchor": "end" }, value ? unit.format(value) : "0"),
  ]);
  const timeLabels = [
    createSvgElement("text", { x: LEFT, y: HEIGHT - 3 }, "a minute ago"),
    createSvgElement("text", { x: WIDTH, y: HEIGHT - 3, "text-anchor": "end" }, "now"),
  ];
  const curves = lines.map(({ color, isLimit, values }) => {
    const points = values.flatMap((value, index) => (Number.isNaN(value) ? [] : [[scaleX(values.length - 1 - index), scaleY(value)]]));
    const baselinePoints = [points.at(-1), points.at(0)].flatMap((point) => (point ? [[point[0], BOTTOM]] : []));
    const area = isLimit ? [] : [createSvgElement("polygon", { class: "area", points: [...points, ...baselinePoints].join(" ") })];
    const stroke = createSvgElement("polyline", { class: isLimit ? "stroke dashed" : "stroke", points: points.join(" ") });
    return createSvgElement("g", { class: color }, ...area, stroke);
  });
  return createSvgElement("svg", { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, "aria-hidden": "true" }, ...grid, ...timeLabels, ...curves);
}
