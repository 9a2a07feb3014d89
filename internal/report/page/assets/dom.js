// Element construction, and in-place updates. Data enters the page only as text nodes and attribute values.

// element('td.left', {title: 'x'}, ...children) creates an element. The attributes are optional, and
// function values are event handlers. Children may be nested arrays; null, false and '' are skipped.
function element(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.handlers = {};
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === 'function') node.handlers[name] = value;
    // The content security policy blocks the style attribute, but not the CSSOM.
    else if (name === 'style') node.style.cssText = value;
    else if (isKnown(value)) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(child => child || child === 0));
  return node;
}

// Handlers are delegated, so that patchNode can replace them.
for (const type of ['click', 'keydown', 'pointermove', 'pointerdown', 'pointerout']) {
  document.addEventListener(type, event => event.target.handlers?.[type]?.(event));
}

const getNodeKey = node => `${node.nodeName} ${node.dataset?.key ?? ''}`;

// Makes the children of parent equal to newNodes. An existing node with the same tag and data-key
// is updated in place, which preserves its scroll position, focus and text selection.
function patchChildren(parent, newNodes) {
  const candidates = Map.groupBy(parent.childNodes, getNodeKey);
  const nodes = newNodes.map(newNode => {
    const existing = candidates.get(getNodeKey(newNode))?.shift();
    return existing ? patchNode(existing, newNode) : newNode;
  });
  for (const unused of [...candidates.values()].flat()) unused.remove();

  // Moving a node resets its state, so the one with the focus or the selection stays and the others move.
  const isActive = node => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
  const anchorIndex = nodes.findIndex(node => node.parentNode === parent && isActive(node));
  let cursor = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === cursor || index === anchorIndex) cursor = node.nextSibling;
    else parent.insertBefore(node, cursor);
  });
}

function patchNode(node, newNode) {
  if (node.nodeType === Node.TEXT_NODE) {
    // Changing selected text would clear the selection, so its numbers are frozen until it is deselected.
    const maskNumbers = text => text.replace(/[+−-]?\d[\d.,]*/g, '0');
    const isFrozen = () => isSelected(node) && maskNumbers(node.data) === maskNumbers(newNode.data);
    if (node.data !== newNode.data && !isFrozen()) node.data = newNode.data;
    return node;
  }
  const names = new Set([...node.getAttributeNames(), ...newNode.getAttributeNames()]);
  // The size of a canvas is set when it is painted, and whether details are open by the user.
  for (const name of names.difference(new Set(['width', 'height', 'open']))) {
    const value = newNode.getAttribute(name);
    if (value === node.getAttribute(name)) continue;
    if (name === 'style') node.style.cssText = newNode.style.cssText;
    else if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  node.handlers = newNode.handlers;
  node.paint = newNode.paint;
  patchChildren(node, [...newNode.childNodes]);
  return node;
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}
