// Helpers for the dashboard and the API page. Strings are always inserted as text nodes, never as HTML.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/** @param {string} id @returns {HTMLElement} */
export function getElementById(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** Returns a `dt` and `dd` pair for each of `fields`. @param {Record<string, string>} fields @returns {HTMLElement[]} */
export function createDefinitionItems(fields) {
  return Object.entries(fields).map(([name, value]) => createElement("div", "", createElement("dt", "", name), createElement("dd", "", value)));
}

/**
 * Fetches `path` from this server. The URL is built from `location`, because the document's base URL can contain
 * credentials, which `fetch` rejects.
 * @param {string} path @param {RequestInit} [options] @returns {Promise<Response>}
 */
export function fetchFromServer(path, options) {
  const url = new URL(`.${path}`, location.origin + location.pathname);
  return fetch(url, { cache: "no-store", redirect: "manual", ...options });
}

/**
 * Replaces the children of `container` with the result of `renderNodes`, or with its error message.
 * @param {HTMLElement} container @param {() => Promise<Node[]>} renderNodes
 */
export async function renderResult(container, renderNodes) {
  container.replaceChildren(...(await renderNodes().catch((error) => [createElement("p", "red", String(error.message))])));
}
