// Builds one shader: its parameters, its page bindings, its helper functions and its workgroup reductions. Extents,
// strides and addresses are uniform parameters, so that few shaders serve all shapes.
import type { Dispatch, DispatchContext, GpuTarget, Page } from "./dispatch.js";

/** WebGPU's limit for one axis of a dispatch. Further workgroups go on a second axis. */
export const MAX_WORKGROUPS = 65_535;

/** "patch" writes part of a word, which adjacent invocations share, and so needs atomics. */
type PageAccess = "read" | "write" | "patch";
const ACCESS_ORDER: readonly PageAccess[] = ["read", "write", "patch"];

/** Expressions: a zero that the compiler cannot fold; and, in `main`, the workgroup's and the invocation's index. */
export const [OPAQUE_ZERO, GROUP, LOCAL] = ["parameters[0].x", "group", "local"];

export class Shader {
  readonly target: GpuTarget;
  readonly #context: DispatchContext;
  readonly #parameters: number[] = [0];
  readonly #pages: (Page & { use: PageAccess })[] = [];
  readonly #declarations = new Map<string, string>();
  readonly #extensions = new Set<string>();
  #reportsErrors = false;
  #names = 0;

  constructor(context: DispatchContext) {
    this.target = context.target;
    this.#context = context;
  }

  /** Adds a u32 parameter, and returns its expression. A negative number wraps, as address arithmetic does. */
  parameter(value: number): string {
    const index = this.#parameters.push(value >>> 0) - 1;
    return `parameters[${index >> 2}].${"xyzw"[index & 3]}`;
  }

  /**
   * Declares a look-up function for a constant table. The table is stored among the parameters: an array in the code
   * would be copied for each invocation, and could exceed WGSL's limits of 2,047 items and 8,192 private bytes.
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

  /** Binds a page. Returns the `N` of `readN(word)`, `writeN(word, value)` and `patchN(word, mask, value)`. */
  bind({ region, index }: Page, use: PageAccess): number {
    const known = this.#pages.findIndex((page) => page.region === region && page.index === index);
    if (known < 0) return this.#pages.push({ region, index, use }) - 1;
    if (ACCESS_ORDER.indexOf(use) > ACCESS_ORDER.indexOf(this.#pages[known].use)) this.#pages[known].use = use;
    return known;
  }

  /** A statement that fails the run with a u32 of detail, unless it has failed already. */
  fail(detail: string): string {
    this.#reportsErrors = true;
    const step = this.parameter(this.#context.step + 1);
    return `if (atomicLoad(&failure[0]) == 0u) { atomicStore(&failure[1], ${detail}); atomicStore(&failure[0], ${step}); }`;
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

  /** Finishes a shader with one invocation for each of `count` items. The body sees its index as `item`. */
  finishForEach(count: number, body: string): Dispatch {
    const size = 64;
    const guard = `let item = ${GROUP} * ${size}u + ${LOCAL};\nif (item >= ${this.parameter(count)}) { return; }`;
    return this.finish(size, Math.ceil(count / size), `${guard}\n${body}`);
  }

  finish(workgroupSize: number, workgroups: number, body: string): Dispatch {
    const count = this.parameter(workgroups);
    const errorAccess = this.#reportsErrors ? "write" : this.#context.skipsAfterError ? "read" : undefined;
    const record = `@group(0) @binding(${this.#pages.length + 1}) var`;
    const code = [
      ...[...this.#extensions].map((extension) => `enable ${extension};`),
      `@group(0) @binding(0) var<uniform> parameters: array<vec4u, ${Math.ceil(this.#parameters.length / 4)}>;`,
      ...this.#pages.map(({ use }, number) => pageDeclarations(number, use)),
      errorAccess === "write" ? `${record}<storage, read_write> failure: array<atomic<u32>, 2>;` : "",
      errorAccess === "read" ? `${record}<storage, read> failure: array<u32, 2>;` : "",
      ...this.#declarations.values(),
      `@compute @workgroup_size(${workgroupSize})`,
      `fn main(@builtin(workgroup_id) groupId: vec3u, @builtin(local_invocation_index) ${LOCAL}: u32) {`,
      `let ${GROUP} = groupId.y * ${MAX_WORKGROUPS}u + groupId.x;`,
      `if (${GROUP} >= ${count}${errorAccess === "read" ? " || failure[0] != 0u" : ""}) { return; }`,
      body,
      "}",
    ].join("\n");
    const pages = this.#pages.map(({ use, ...page }) => ({ ...page, isWritten: use !== "read" }));
    return { code, parameters: this.#parameters, pages, errorAccess, workgroups };
  }
}

function pageDeclarations(n: number, use: PageAccess): string {
  const [access, element] = [use === "read" ? "read" : "read_write", use === "patch" ? "atomic<u32>" : "u32"];
  const word = `page${n}[word]`;
  const store = use === "patch" ? `atomicStore(&${word}, value)` : `${word} = value`;
  const patch = `atomicAnd(&${word}, ~mask); atomicOr(&${word}, value & mask);`;
  return [
    `@group(0) @binding(${n + 1}) var<storage, ${access}> page${n}: array<${element}>;`,
    `fn read${n}(word: u32) -> u32 { return ${use === "patch" ? `atomicLoad(&${word})` : word}; }`,
    use === "read" ? "" : `fn write${n}(word: u32, value: u32) { ${store}; }`,
    use === "patch" ? `fn patch${n}(word: u32, mask: u32, value: u32) { ${patch} }` : "",
  ].join("\n");
}

/**
 * Declares `name(value, local)`, a tree reduction over the workgroup. Every invocation must call it, and all get the
 * result. `combine` is "+" or a function's name, and must be associative and commutative.
 */
export function workgroupReduce(shader: Shader, name: string, type: string, size: number, combine: string): string {
  const slots = `${name}Slots`;
  const [a, b] = [`${slots}[local]`, `${slots}[local + half]`];
  return shader.declare(
    name,
    () => `var<workgroup> ${slots}: array<${type}, ${size}>;
    fn ${name}(value: ${type}, local: u32) -> ${type} {
      workgroupBarrier();
      ${slots}[local] = value;
      workgroupBarrier();
      for (var half = ${size / 2}u; half > 0u; half >>= 1u) {
        if (local < half) { ${a} = ${combine === "+" ? `${a} + ${b}` : `${combine}(${a}, ${b})`}; }
        workgroupBarrier();
      }
      return ${slots}[0];
    }`,
  );
}

/**
 * The same for a sum, in two barriers if there are subgroups. WGSL leaves open which invocations share a subgroup, so
 * this assumes nothing about that.
 */
export function workgroupSum(shader: Shader, type: "f32" | "vec4f", size: number): string {
  const name = `sum${size}${type}`;
  if (!shader.target.hasSubgroups) return workgroupReduce(shader, name, type, size, "+");
  shader.enable("subgroups");
  return shader.declare(
    name,
    () => `var<workgroup> ${name}Slots: array<${type}, ${size}>;
    fn ${name}(value: ${type}, local: u32) -> ${type} {
      let lane = subgroupExclusiveAdd(1u);
      let subgroupSize = subgroupAdd(1u);
      let partial = subgroupAdd(value);
      workgroupBarrier();
      ${name}Slots[local] = select(${type}(), partial, lane == 0u);
      workgroupBarrier();
      var total = ${type}();
      for (var slot = lane; slot < ${size}u; slot += subgroupSize) { total += ${name}Slots[slot]; }
      return subgroupAdd(total);
    }`,
  );
}
