// DOM helpers. Strings are only appended as text nodes, so a label is never parsed as markup.

const TOAST_DURATION_MS = 8000;

export const getElement = (id) => document.getElementById(id);

/** Create an element from a tag with classes, and properties or children: `("p.hint", {title}, "text")`. */
export function createElement(selector, ...contents) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const content of contents.flat().filter(Boolean)) {
    if (content instanceof Node || typeof content === "string") {
      element.append(content);
    } else {
      const { style, ...properties } = content;
      Object.assign(element, properties);
      Object.assign(element.style, style);
    }
  }
  return element;
}

const renderedData = new WeakMap();

/** Replace the children of `element` only if `data` has changed: replacing one during a click loses the click. */
export function renderIfChanged(element, data, createChildren) {
  const json = JSON.stringify(data);
  if (renderedData.get(element) !== json) {
    renderedData.set(element, json);
    element.replaceChildren(...createChildren(data));
  }
}

/** Fill `group` with a radio button for each [value, text] pair in `options`. */
export function renderRadioGroup(group, options, selectedValue, onSelect) {
  renderIfChanged(group, options, () =>
    options.map(([value, text]) => {
      const input = createElement("input", { type: "radio", name: group.id, onchange: () => onSelect(value) });
      return createElement("label.one-line", input, text);
    }),
  );
  options.forEach(([value], index) => {
    group.children[index].firstChild.checked = value === selectedValue;
  });
}

let toastTimer;

function showToast(message) {
  Object.assign(getElement("toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (getElement("toast").hidden = true), TOAST_DURATION_MS);
}

/** Wrap an async event `handler` so that its error is shown in a toast. */
export const withErrorToast = (handler) => (...args) => handler(...args).catch((error) => showToast(error.message));
