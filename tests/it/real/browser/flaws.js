// Each function lists the text that has the flaw.

function visibleText() {
  const hasText = (node) =>
    [...node.childNodes].some((child) => child.nodeType === Node.TEXT_NODE && child.data.trim());
  return [...document.querySelectorAll("body *")].filter((node) => hasText(node) && node.checkVisibility());
}

/** Wider than its own box, or beyond the window or its card. */
function cutOffText() {
  const isCut = (node) => {
    const edge = Math.min(innerWidth, (node.closest(".card") ?? document.body).getBoundingClientRect().right);
    const overflows = node instanceof HTMLElement && node.clientWidth > 0 && node.scrollWidth > node.clientWidth + 1;
    const cell = node.closest("td")?.getBoundingClientRect().right ?? Infinity;
    return overflows || node.getBoundingClientRect().right > Math.min(edge, cell) + 1;
  };
  return visibleText()
    .filter(isCut)
    .map((node) => node.textContent);
}

/** In a box that would have to be scrolled. */
function scrolledText() {
  const scrolls = (node) => getComputedStyle(node).overflowY !== "visible" && node.scrollHeight > node.clientHeight + 1;
  return [...document.querySelectorAll("body *")].filter(scrolls).map((node) => node.textContent.slice(0, 80));
}

/** Below the 4.5 to 1 of WCAG AA. A canvas blends the layers as the page does. */
function faintText() {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = Array.from(canvas.getImageData(0, 0, 1, 1).data, (byte) => linear(byte / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const isFaint = (node) => {
    const ink = getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"];
    const [back, front] = [luminance(behind(node)), luminance([...behind(node), ink])];
    return Math.max(back / front, front / back) < 4.5;
  };
  return visibleText()
    .filter(isFaint)
    .map((node) => node.textContent);
}
