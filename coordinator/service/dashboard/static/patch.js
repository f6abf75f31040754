// Makes a part of the page look like a fresh copy, and touches only what differs, so that focus,
// selection, typed text and opened details outlive a refresh. Siblings pair up by data-key, and
// else in order.

const THE_BROWSERS = ["open", "data-stacked"]; // attributes that the server knows nothing of

const keyOf = (node) => node.dataset?.key;

export function patch(present, fresh) {
  const wanted = [...fresh.childNodes];
  const wantedKeys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  const unkeyed = [];
  for (const node of [...present.childNodes]) {
    const key = keyOf(node);
    if (key === undefined) unkeyed.push(node);
    else if (wantedKeys.has(key) && !keyed.has(key)) keyed.set(key, node);
    else node.remove();
  }

  const result = wanted.filter(isContent).map((node) => {
    const key = keyOf(node);
    const old = key === undefined ? unkeyed.shift() : keyed.get(key);
    keyed.delete(key);
    if (old?.nodeName !== node.nodeName) {
      old?.remove();
      return node.nodeType === Node.TEXT_NODE ? node : withoutLineBreaks(node);
    }
    update(old, node);
    return old;
  });
  unkeyed.forEach((node) => node.remove());

  let place = present.firstChild;
  for (const node of result) {
    if (node === place) place = place.nextSibling;
    else present.insertBefore(node, place);
  }
}

// The line breaks between a template's tags would throw the pairing off.
function isContent(node) {
  return node.nodeType !== Node.TEXT_NODE || !/^\s*\n\s*$/.test(node.data);
}

function withoutLineBreaks(element) {
  for (const node of [...element.childNodes]) {
    if (!isContent(node)) node.remove();
    else if (node.nodeType === Node.ELEMENT_NODE) withoutLineBreaks(node);
  }
  return element;
}

function update(old, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!THE_BROWSERS.includes(name) && !node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, node);
}
