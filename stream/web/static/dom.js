// Create elements and patch the document to match them. Strings become text nodes and are never parsed as HTML.

// These options are assigned as element properties. All others are set as attributes.
const PROPERTY_NAMES = ["onclick", "onchange", "oninput", "onsubmit", "figureJson"];

const isRenderable = (child) => child != null && child !== false;

/** Return a new element, in hyperscript style. `selector` is `tag.class.class`; null and false are skipped. */
export function h(selector, options, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = document.createElement(tag);
  element.append(...children.flat(Infinity).filter(isRenderable));
  for (const [name, value] of Object.entries(options ?? {})) {
    if (value == null || value === false) continue;
    if (name === "class") classNames.push(...value.split(" "));
    else if (name === "style") for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else if (PROPERTY_NAMES.includes(name)) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.classList.add(...classNames);
  return element;
}

/** Update `current` in place to match `target`, so that a refresh preserves focus, scrolling and typed input. */
export function patchNode(current, target) {
  if (current.nodeName !== target.nodeName || current.dataset?.key !== target.dataset?.key) {
    current.replaceWith(target);
  } else if (current.nodeType === Node.TEXT_NODE) {
    if (current.data !== target.data) current.data = target.data;
  } else {
    for (const name of PROPERTY_NAMES) current[name] = target[name] ?? null;
    // Plotly manages the attributes and children of a chart.
    if (target.figureJson) return;
    const { value } = target;
    const isNewValue = current.matches("select") || current.getAttribute("value") !== target.getAttribute("value");
    patchAttributes(current, target);
    patchChildren(current, target);
    if (isNewValue && current.value !== value) current.value = value;
  }
}

function patchAttributes(current, target) {
  for (const name of new Set([...current.getAttributeNames(), ...target.getAttributeNames()])) {
    const value = target.getAttribute(name);
    // `open` records that the user expanded a <details> element.
    if (name === "open" || value === current.getAttribute(name)) continue;
    if (name === "style") current.style.cssText = target.style.cssText;
    else if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
}

function patchChildren(current, target) {
  const currentChildren = [...current.childNodes];
  const targetChildren = [...target.childNodes];
  for (const [index, child] of targetChildren.entries()) {
    if (index < currentChildren.length) patchNode(currentChildren[index], child);
    else current.append(child);
  }
  for (const child of currentChildren.slice(targetChildren.length)) child.remove();
}

/** Render the page again from the data that is already loaded. */
export const requestRender = () => dispatchEvent(new Event("rerender"));
