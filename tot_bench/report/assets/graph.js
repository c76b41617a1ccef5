// Draws an episode's nodes as buttons over an SVG of its edges, with a column for each step.

const MIN_READABLE_ZOOM = 0.72;
const MAX_BOARDS = 400; // a board is many elements, so a larger graph is drawn as text

class Graph {
  #findElement; // finds an element of the view by its class
  #onSelect;
  #viewport;
  #zoom = 1;
  #boxes = new Map(); // keyed by node

  /** `onSelect` is called with the node that the user selects. */
  constructor(findElement, onSelect) {
    this.#findElement = findElement;
    this.#onSelect = onSelect;
    this.#viewport = findElement("viewport");
    this.#viewport.onkeydown = (event) => this.#handleArrowKey(event);
    this.#viewport.onpointermove = (event) => {
      if (event.buttons === 1 && event.pointerType === "mouse" && event.target.closest(".sheet")) {
        this.#viewport.scrollBy(-event.movementX, -event.movementY);
      }
    };
    findElement("zoom-in").onclick = () => this.#zoomTo(Math.min(this.#zoom * 1.25, 2));
    findElement("zoom-out").onclick = () => this.#zoomTo(this.#zoom / 1.25);
    findElement("zoom-fit").onclick = () => this.#zoomTo(Math.min(this.#fitWidth, this.#fitHeight));
    findElement("every-node").onchange = () => this.#resetVisibleNodes();
  }

  show(episode, selected) {
    Object.assign(this, { episode, selected, step: Infinity });
    this.#resetVisibleNodes();
  }

  select(node) {
    this.selected = node;
    if (!this.shown.has(node)) {
      expandChildren(node.parents[0], this.shown);
      addWithAncestors(this.shown, node);
      this.#draw();
    }
    for (const element of this.#viewport.querySelectorAll(".merged")) element.classList.remove("merged");
    const { card, parents, edges } = this.#boxes.get(node);
    if (parents.length > 1) {
      for (const element of [...parents.map((parent) => parent.card), ...edges]) element.classList.add("merged");
    }
    markCurrent(this.#findElement("cards"), card);
    scrollIntoPane(card, this.#viewport);
  }

  /** Fade the nodes that the search had not reached by visit `step`. */
  rewind(step) {
    this.step = step;
    for (const { node, collapsedParent, card, edges } of this.boxes) {
      const later = (node ? [node] : listCollapsedChildren(collapsedParent, this.shown)).every(({ reached }) => reached > step);
      for (const element of [card, ...edges]) element.classList.toggle("later", later);
    }
  }

  get #fitWidth() {
    return Math.min(1, this.#viewport.clientWidth / this.size.width);
  }

  get #fitHeight() {
    return Math.min(1, (this.#viewport.clientHeight - this.#findElement("steps").offsetHeight) / this.size.height);
  }

  #resetVisibleNodes() {
    const { nodes } = this.episode;
    this.shown = this.#findElement("every-node").checked ? new Set(nodes) : chooseVisibleNodes(this.episode, showsOracle());
    addWithAncestors(this.shown, this.selected);
    this.#draw();
    const fitZoom = Math.min(this.#fitWidth, this.#fitHeight);
    this.#zoomTo(fitZoom >= MIN_READABLE_ZOOM ? fitZoom : Math.max(this.#fitWidth, MIN_READABLE_ZOOM));
    this.select(this.selected);
  }

  #draw() {
    const { nodes } = this.episode;
    this.#boxes = new Map();
    for (const node of nodes.filter((node) => this.shown.has(node))) this.#boxes.set(node, this.#createNodeBox(node));
    const stubs = [...this.shown].filter((node) => listCollapsedChildren(node, this.shown).length);
    this.boxes = [...this.#boxes.values(), ...stubs.map((node) => this.#createStubBox(node))];
    this.size = layOut(this.boxes);

    const svg = this.#findElement("edges");
    const [cards, edges, pathEdges] = Array.from({ length: 3 }, () => new DocumentFragment());
    for (const box of this.boxes) {
      const { x, y, width, height, card } = box;
      Object.assign(card.style, toPixels({ left: x - width / 2, top: y - height / 2, width, height }));
      card.tabIndex = -1;
      cards.append(card);
      box.edges = box.parents.map((parent) => {
        const edge = document.createElementNS(svg.namespaceURI, "path");
        edge.setAttribute("d", buildEdgePath(parent, box));
        edge.classList.add(box.node ? getNodeStatus(box.node) : "pruned");
        return (box.node?.submitted ? pathEdges : edges).appendChild(edge);
      });
    }
    this.#findElement("cards").replaceChildren(cards);
    svg.replaceChildren(edges, pathEdges);
    Object.assign(this.#findElement("drawing").style, toPixels({ width: this.size.width, height: this.size.height }));
    this.#findElement("drawn").textContent = `${formatNumber(this.shown.size)} of ${formatCount(nodes.length, "node")}`;
    this.#scale();
    this.rewind(this.step);
  }

  #createNodeBox(node) {
    const { hasNamedModels, blamed } = this.episode;
    const box = createNodeCard(node, { withBoard: this.shown.size <= MAX_BOARDS, withModel: hasNamedModels, isFailureNode: node === blamed });
    box.card.onclick = () => this.#onSelect(node);
    return { ...box, node, depth: node.depth, parents: node.parents.map((parent) => this.#boxes.get(parent)) };
  }

  #createStubBox(collapsedParent) {
    const collapsed = listCollapsedChildren(collapsedParent, this.shown);
    const box = createStubCard(collapsed);
    box.card.onclick = () => this.#selectAndFocus(collapsed[0]);
    return { ...box, collapsedParent, depth: collapsedParent.depth + 1, parents: [this.#boxes.get(collapsedParent)] };
  }

  #selectAndFocus(node) {
    this.#onSelect(node);
    this.#boxes.get(node).card.focus({ preventScroll: true });
  }

  #handleArrowKey(event) {
    if (hasModifier(event)) return;
    const current = this.#boxes.get(this.selected);
    const column = this.boxes.filter((box) => box.depth === current.depth).sort((a, b) => a.y - b.y);
    const findNeighbor = (offset) => {
      const box = column[column.indexOf(current) + offset];
      return box && (box.node ?? listCollapsedChildren(box.collapsedParent, this.shown)[0]);
    };
    const { parents, children } = this.selected;
    const moves = {
      ArrowLeft: parents[0],
      ArrowRight: children.find((child) => child.submitted) ?? children.find((c) => this.shown.has(c)) ?? children[0],
      ArrowUp: findNeighbor(-1),
      ArrowDown: findNeighbor(1),
    };
    if (event.key in moves) event.preventDefault();
    if (moves[event.key]) this.#selectAndFocus(moves[event.key]);
  }

  #zoomTo(zoom) {
    this.#zoom = zoom;
    this.#scale();
    scrollIntoPane(this.#boxes.get(this.selected).card, this.#viewport);
  }

  #scale() {
    const [width, height] = [this.size.width, this.size.height].map((length) => Math.floor(length * this.#zoom));
    this.#findElement("drawing").style.scale = this.#zoom;
    Object.assign(this.#findElement("scaled").style, toPixels({ width, height }));
    const labels = this.size.columns.map((middle, depth) => {
      const label = createElement("span", depth ? `Step ${depth}` : "Problem");
      label.style.left = `${middle * this.#zoom}px`;
      return label;
    });
    this.#findElement("steps").replaceChildren(...labels);
  }
}
