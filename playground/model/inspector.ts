// A GGUF file's metadata and tensors. Whatever is long is shown a part at a time.
import { type GgufFile, type GgufValue, storedBytes } from "ggml-ts/gguf";
import { byId, bytesText, counted, element, numberText } from "../dom.js";

const ITEMS_AT_ONCE = 100;
const CHARACTERS_AT_ONCE = 10_000;
const PREVIEW_LENGTH = 80;

type Content = Node | string;

/** A table's row. The cells after its name are made only if it is shown. */
interface Entry {
  readonly name: string;
  cells(): Content[];
}

const section = byId("inspector");
const filter = byId<HTMLInputElement>("filter");

/** Adds the first part to `list`, and gives a button that adds the next. */
function inParts(list: Element, total: number, size: number, part: (from: number, to: number) => Content[]): Node {
  const button = element("button");
  let shown = 0;
  function showMore(): void {
    list.append(...part(shown, shown + size));
    shown += size;
    button.hidden = shown >= total;
    button.textContent = `Show more (${numberText(total - shown)} left)`;
  }
  button.addEventListener("click", showMore);
  showMore();
  return button;
}

function clipped(text: string, length: number): string {
  return text.length > length ? `${text.slice(0, length)}…` : text;
}

/** An f32 has about seven digits: 0.1, and not 0.10000000149011612. */
function scalarText(value: GgufValue, isF32: boolean): string {
  return String(isF32 ? Number(Number(value).toPrecision(7)) : value);
}

function valueView(value: GgufValue, isF32: boolean): Content {
  const isText = typeof value === "string";
  if (!isText && typeof value !== "object") return scalarText(value, isF32);
  if (isText && value.length <= PREVIEW_LENGTH) return value;
  const summary = isText ? clipped(value, PREVIEW_LENGTH) : counted(value.length, "item");
  const [details, list] = [element("details", element("summary", summary)), element("div")];
  const part = (from: number, to: number): Content[] =>
    isText
      ? [value.slice(from, to)]
      : value.slice(from, to).map((item, i) => element("div", `${from + i}: `, valueView(item, isF32)));
  const fill = (): void =>
    details.append(list, inParts(list, value.length, isText ? CHARACTERS_AT_ONCE : ITEMS_AT_ONCE, part));
  details.addEventListener("toggle", fill, { once: true });
  return details;
}

/** A narrow column breaks a name between its words. */
function nameView(name: string): Content {
  if (name.length > PREVIEW_LENGTH) return valueView(name, false);
  return element("span", ...name.split(/(?<=[._])/).flatMap((word) => [word, element("wbr")]));
}

function showTable(id: string, headings: readonly string[], entries: readonly Entry[]): void {
  const wanted = filter.value.trim().toLowerCase();
  const found = entries.filter(({ name }) => name.toLowerCase().includes(wanted));
  const body = element("tbody");
  const more = inParts(body, found.length, ITEMS_AT_ONCE, (from, to) =>
    found
      .slice(from, to)
      .map(({ name, cells }) => element("tr", ...[nameView(name), ...cells()].map((c) => element("td", c)))),
  );
  const head = element("thead", element("tr", ...headings.map((heading) => element("th", heading))));
  byId(id).replaceChildren(element("table", head, body), more);
}

function metadataEntries({ metadata }: GgufFile): Entry[] {
  return [...metadata].map(([name, value]) => ({
    name,
    cells(): Content[] {
      const type = metadata.entry(name)?.type ?? "";
      return [type, valueView(value, type.startsWith("f32"))];
    },
  }));
}

function tensorEntries({ tensors, unknownTensors }: GgufFile): Entry[] {
  return [...tensors, ...unknownTensors].map((tensor) => ({
    name: tensor.name,
    cells(): Content[] {
      const shape = tensor.shape.join(" × ");
      if ("typeId" in tensor) return [`unknown (${tensor.typeId})`, shape, "?"];
      return [tensor.dtype, shape, bytesText(storedBytes(tensor))];
    },
  }));
}

export function hideInspector(): void {
  section.hidden = true;
  filter.oninput = null;
}

export function inspect(file: GgufFile, bytes: number): void {
  const [keys, tensors] = [metadataEntries(file), tensorEntries(file)];
  const weights = file.tensors.reduce((sum, { shape }) => sum + shape.reduce((count, size) => count * size, 1), 0);
  const counts = [counted(keys.length, "key"), counted(tensors.length, "tensor"), counted(weights, "weight")];
  byId("file-summary").textContent = [`GGUF version ${file.version}`, bytesText(bytes), ...counts].join(" · ");
  function showTables(): void {
    showTable("metadata", ["Key", "Type", "Value"], keys);
    showTable("tensors", ["Tensor", "Type", "Shape", "Size"], tensors);
  }
  filter.value = "";
  filter.oninput = showTables;
  showTables();
  section.hidden = false;
}
