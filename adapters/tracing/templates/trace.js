// Messages are rendered when a row is expanded, so that the file stores shared messages only once.
const { messages, nodes, details } = JSON.parse(document.getElementById("data").textContent);

function appendElement(parent, tag, className, text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(element);
}

function appendMessages(parent, heading, indexes) {
  if (indexes.length) appendElement(parent, "h3", "", heading);
  for (const index of indexes) {
    const { role, text, calls, images } = messages[index];
    const container = appendElement(parent, "div", "message");
    appendElement(container, "span", "muted", role);
    for (const part of [text, ...calls].filter(Boolean)) {
      appendElement(container, "div", "text", part);
    }
    for (const url of images) {
      if (url.startsWith("data:image/")) appendElement(container, "img", "").src = url;
      else appendElement(container, "div", "text", `image: ${url}`);
    }
  }
}

// Each node is [message index, index of the previous node or -1].
function getMessageIndexes(lastNode) {
  const indexes = [];
  for (let node = lastNode; node >= 0; node = nodes[node][1]) indexes.push(nodes[node][0]);
  return indexes.reverse();
}

document.addEventListener("toggle", ({ target: row }) => {
  if (row.querySelector(".detail")) return;
  const { attributes, inputNode, outputIndexes } = details[row.dataset.row];
  const panel = appendElement(row, "div", "detail");
  const summary = attributes.map(([name, value]) => `${name}: ${value}`).join("  ·  ");
  appendElement(panel, "div", "text muted", summary);
  appendMessages(panel, "It saw", getMessageIndexes(inputNode));
  appendMessages(panel, "It gave", outputIndexes);
}, true);
