// The API documentation page: renders a form for each operation in openapi.json.

import { createDefinitionItems, createElement, fetchFromServer, getElementById, renderResult } from "./page.js";

const PREVIEW_BYTES = 16384;
/** @type {Record<string, string>} */
const METHOD_COLORS = { get: "blue", head: "violet", put: "amber", delete: "red" };

/** @typedef {{ name: string, in: string, description: string, required?: boolean, example?: string }} Parameter */
/** @typedef {{ summary: string, description?: string, parameters?: Parameter[], requestBody?: object, responses: object }} Operation */
/** @typedef {[Parameter, HTMLInputElement | HTMLTextAreaElement]} Field */

/** @type {Parameter[]} */
const BODY_PARAMETERS = [
  { name: "Content-Type", in: "header", description: "Stored with the value.", example: "text/plain" },
  { name: "Body", in: "body", description: "The value.", example: "Hello" },
];

/** @type {Parameter} */
const CUSTOM_HEADER_PARAMETER = { name: "Another header", in: "headerLine", description: "Such as If-None-Match: * or Range: bytes=0-99." };

/** Parses the JSON in `text` and replaces each `$ref` with its target. @param {string} text @returns {any} */
function parseWithReferences(text) {
  const root = JSON.parse(text);
  /** @type {(pointer: string) => unknown} */
  const resolvePointer = (pointer) => pointer.split("/").slice(1).reduce((part, name) => part[name], root);
  return JSON.parse(text, (_, value) => (value?.$ref ? resolvePointer(value.$ref) : value));
}

/** @param {string} method @param {string} path @param {Field[]} fields @returns {Promise<Node[]>} */
async function sendOperation(method, path, fields) {
  const query = new URLSearchParams();
  const headers = new Headers();
  let body;
  for (const [{ name, in: parameterLocation }, { value }] of fields) {
    // The proxy's `path` parameter is not percent-encoded, so that its slashes are preserved.
    if (parameterLocation === "path") path = path.replace(`{${name}}`, () => (name === "path" ? value : encodeURIComponent(value)));
    if (parameterLocation === "query" && value) query.set(name, value);
    if (parameterLocation === "header" && value) headers.set(name, value);
    if (parameterLocation === "headerLine" && value) headers.set(value.split(":")[0], value.slice(value.indexOf(":") + 1));
    if (parameterLocation === "body") body = value;
  }
  path += query.size > 0 ? `?${query}` : "";
  const response = await fetchFromServer(path, { method, headers, body });
  const text = await (await response.blob()).slice(0, PREVIEW_BYTES).text();
  const status = response.type === "opaqueredirect" ? "a redirect" : `${response.status} ${response.statusText}`;
  const headerLines = [...response.headers].map(([name, value]) => `${name}: ${value}\n`).join("");
  return [createElement("p", response.ok ? "green" : "red", `${method} ${path}: ${status}`), createElement("pre", "", `${headerLines}\n${text}`)];
}

/** @param {string} method @param {string} path @param {Operation} operation @param {Parameter[]} pathParameters */
function renderOperation(method, path, operation, pathParameters) {
  const parameters = [...pathParameters, ...(operation.parameters ?? []), CUSTOM_HEADER_PARAMETER, ...(operation.requestBody ? BODY_PARAMETERS : [])];
  /** @type {Field[]} */
  const fields = parameters.map((parameter) => {
    const input = createElement(parameter.in === "body" ? "textarea" : "input", "");
    return [parameter, Object.assign(input, { name: parameter.name, value: parameter.example ?? "", required: !!parameter.required })];
  });
  const labels = fields.map(([{ name, description }, input]) => createElement("label", "", name, input, createElement("span", "muted", description)));
  const form = createElement("form", "", ...labels, createElement("button", "", "Send"));
  const responseContainer = createElement("div", "response");
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    renderResult(responseContainer, () => sendOperation(method.toUpperCase(), path, fields));
  });
  const responses = Object.entries(operation.responses).map(([status, { description }]) => [status, description]);
  const title = [createElement("b", METHOD_COLORS[method], method.toUpperCase()), createElement("code", "", path), createElement("span", "muted", operation.summary)];
  return createElement(
    "details",
    "card",
    createElement("summary", "", ...title),
    createElement("p", "", operation.description ?? ""),
    createElement("dl", "", ...createDefinitionItems(Object.fromEntries(responses))),
    form,
    responseContainer,
  );
}

renderResult(getElementById("operations"), async () => {
  const { info, paths } = parseWithReferences(await (await fetchFromServer("/openapi.json")).text());
  const sections = Object.entries(paths).flatMap(([path, { parameters = [], ...methods }]) =>
    Object.entries(methods).map(([method, operation]) => renderOperation(method, path, /** @type {Operation} */ (operation), parameters)),
  );
  return [createElement("p", "", `${info.description} Requests from this page change the real cache.`), ...sections];
});
