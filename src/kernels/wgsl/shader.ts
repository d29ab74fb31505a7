// Gathers a shader's parameters, pages and helper functions. Extents, strides and addresses are parameters, so few
// shaders serve all shapes.
import type { Dispatch, GpuTarget, Page, Setting } from "./dispatch.js";

/** Beyond this, workgroups go on to a second axis. */
export const MOST_WORKGROUPS = 65_535;

/** How a page is used. Patching writes parts of words, which neighbouring invocations share, and so needs atomics. */
export type Use = "read" | "write" | "patch";
const USES: readonly Use[] = ["read", "write", "patch"];

/** Expressions that are always there: 0, which the compiler cannot know, and in `main`, the workgroup and the invocation. */
export const [OPAQUE_ZERO, GROUP, LOCAL] = ["parameters[0].x", "group", "local"];

export class Shader {
  readonly target: GpuTarget;
  readonly #setting: Setting;
  readonly #parameters: number[] = [0];
  readonly #pages: (Page & { use: Use })[] = [];
  readonly #declarations = new Map<string, string>();
  readonly #extensions = new Set<string>();
  #reportsFaults = false;
  #names = 0;

  constructor(setting: Setting) {
    this.target = setting.target;
    this.#setting = setting;
  }

  /** A u32. A negative number wraps, as address arithmetic does. */
  parameter(value: number): string {
    const index = this.#parameters.push(value >>> 0) - 1;
    return `parameters[${index >> 2}].${"xyzw"[index & 3]}`;
  }

  /**
   * Gives a function from an index to an entry. The table lies among the parameters: an array in the code would be
   * copied for each invocation, and could pass WGSL's limits of 2,047 items and 8,192 private bytes.
   */
  table(entries: Int32Array): string {
    const name = `table${entries.length}x${entries.reduce((hash, entry) => (Math.imul(hash, 31) + entry) >>> 0, 0)}`;
    return this.declare(name, () => {
      const first = this.#parameters.length;
      for (const entry of entries) this.parameter(entry);
      return `fn ${name}(index: u32) -> u32 { let at = ${first}u + index; return parameters[at >> 2u][at & 3u]; }`;
    });
  }

  name(prefix: string): string {
    return `${prefix}${this.#names++}`;
  }

  /** Adds a function, a constant or a variable once, and gives its name. */
  declare(name: string, code: () => string): string {
    if (!this.#declarations.has(name)) {
      this.#declarations.set(name, "");
      this.#declarations.set(name, code());
    }
    return name;
  }

  enable(extension: "f16" | "subgroups"): void {
    this.#extensions.add(extension);
  }

  /** Gives the number `N` of the functions `readN(word)`, `writeN(word, value)` and `patchN(word, mask, value)`. */
  bind({ region, index }: Page, use: Use): number {
    const known = this.#pages.findIndex((page) => page.region === region && page.index === index);
    if (known < 0) return this.#pages.push({ region, index, use }) - 1;
    if (USES.indexOf(use) > USES.indexOf(this.#pages[known].use)) this.#pages[known].use = use;
    return known;
  }

  /** A statement that fails the run with a u32 of detail, unless it has failed already. */
  fail(detail: string): string {
    this.#reportsFaults = true;
    const step = this.parameter(this.#setting.step + 1);
    return `if (atomicLoad(&fault[0]) == 0u) { atomicStore(&fault[1], ${detail}); atomicStore(&fault[0], ${step}); }`;
  }

  /** The coordinates of a flat index, outermost first, and the statements that compute them. */
  unravel(index: string, shape: readonly number[]): { code: string; coordinates: string[] } {
    const coordinates = shape.map(() => "0u");
    const axes = [...shape.keys()].filter((axis) => shape[axis] > 1);
    const lines: string[] = [];
    let rest = `(${index})`;
    for (const axis of axes.toReversed()) {
      coordinates[axis] = this.name("at");
      if (axis === axes[0]) lines.push(`let ${coordinates[axis]} = ${rest};`);
      else {
        const [extent, outer] = [this.parameter(shape[axis]), this.name("outer")];
        lines.push(`let ${outer} = ${rest} / ${extent};`, `let ${coordinates[axis]} = ${rest} - ${outer} * ${extent};`);
        rest = outer;
      }
    }
    return { code: lines.join("\n"), coordinates };
  }

  /** With one invocation for each of `count` items, whose number is `item`. */
  finishForEach(count: number, body: string): Dispatch {
    const size = 64;
    const guard = `let item = ${GROUP} * ${size}u + ${LOCAL};\nif (item >= ${this.parameter(count)}) { return; }`;
    return this.finish(size, Math.ceil(count / size), `${guard}\n${body}`);
  }

  finish(workgroupSize: number, workgroups: number, body: string): Dispatch {
    const count = this.parameter(workgroups);
    const fault = this.#reportsFaults ? "reports" : this.#setting.heedsFaults ? "heeds" : undefined;
    const record = `@group(0) @binding(${this.#pages.length + 1}) var`;
    const code = [
      ...[...this.#extensions].map((extension) => `enable ${extension};`),
      `@group(0) @binding(0) var<uniform> parameters: array<vec4u, ${Math.ceil(this.#parameters.length / 4)}>;`,
      ...this.#pages.map(({ use }, number) => pageDeclarations(number, use)),
      fault === "reports" ? `${record}<storage, read_write> fault: array<atomic<u32>, 2>;` : "",
      fault === "heeds" ? `${record}<storage, read> fault: array<u32, 2>;` : "",
      ...this.#declarations.values(),
      `@compute @workgroup_size(${workgroupSize})`,
      `fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) ${LOCAL}: u32) {`,
      `let ${GROUP} = place.y * ${MOST_WORKGROUPS}u + place.x;`,
      `if (${GROUP} >= ${count}${fault === "heeds" ? " || fault[0] != 0u" : ""}) { return; }`,
      body,
      "}",
    ].join("\n");
    const pages = this.#pages.map(({ use, ...page }) => ({ ...page, isWritten: use !== "read" }));
    return { code, parameters: this.#parameters, pages, fault, workgroups };
  }
}

function pageDeclarations(n: number, use: Use): string {
  const [access, element] = [use === "read" ? "read" : "read_write", use === "patch" ? "atomic<u32>" : "u32"];
  const word = `page${n}[word]`;
  return [
    `@group(0) @binding(${n + 1}) var<storage, ${access}> page${n}: array<${element}>;`,
    `fn read${n}(word: u32) -> u32 { return ${use === "patch" ? `atomicLoad(&${word})` : word}; }`,
    use === "write" ? `fn write${n}(word: u32, value: u32) { ${word} = value; }` : "",
    use === "patch" ? `fn write${n}(word: u32, value: u32) { atomicStore(&${word}, value); }` : "",
    use === "patch"
      ? `fn patch${n}(word: u32, mask: u32, value: u32) { atomicAnd(&${word}, ~mask); atomicOr(&${word}, value & mask); }`
      : "",
  ].join("\n");
}

// Combining a value from every invocation of a workgroup. All must make the call, and all get the result.

/** Declares `name(value, local)`. `combine` gives an expression, and must be associative and commutative. */
export function treeFold(
  shader: Shader,
  name: string,
  type: string,
  size: number,
  combine: (a: string, b: string) => string,
): string {
  const slots = `${name}Slots`;
  return shader.declare(
    name,
    () => `var<workgroup> ${slots}: array<${type}, ${size}>;
    fn ${name}(value: ${type}, local: u32) -> ${type} {
      workgroupBarrier();
      ${slots}[local] = value;
      workgroupBarrier();
      for (var half = ${size / 2}u; half > 0u; half >>= 1u) {
        if (local < half) { ${slots}[local] = ${combine(`${slots}[local]`, `${slots}[local + half]`)}; }
        workgroupBarrier();
      }
      return ${slots}[0];
    }`,
  );
}

/** With subgroups it takes two barriers. WGSL does not say which invocations share a subgroup, so this does not ask. */
export function workgroupSum(shader: Shader, type: "f32" | "vec4f", size: number): string {
  const name = `sum${size}${type}`;
  if (!shader.target.hasSubgroups) return treeFold(shader, name, type, size, (a, b) => `${a} + ${b}`);
  shader.enable("subgroups");
  return shader.declare(
    name,
    () => `var<workgroup> ${name}Slots: array<${type}, ${size}>;
    fn ${name}(value: ${type}, local: u32) -> ${type} {
      let rank = subgroupExclusiveAdd(1u);
      let members = subgroupAdd(1u);
      let partial = subgroupAdd(value);
      workgroupBarrier();
      ${name}Slots[local] = select(${type}(), partial, rank == 0u);
      workgroupBarrier();
      var total = ${type}();
      for (var slot = rank; slot < ${size}u; slot += members) { total += ${name}Slots[slot]; }
      return subgroupAdd(total);
    }`,
  );
}
