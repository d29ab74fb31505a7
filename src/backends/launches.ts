// A compiled plan is a list of launches, and of loops on the host. Such a loop launches its body again for each
// iteration, bound to other windows of the same memory. So it works on any backend, and compiles once at any length.
import type { Node } from "../graph/node.js";
import type { Location, Loop } from "../plan/step.js";
import type { Launch, Regions } from "./backend.js";
import type { Block } from "./heap.js";

export type Compiled = Launch | CompiledLoop;

interface CompiledLoop {
  readonly loop: Loop;
  /** In the enclosing block. */
  locate(node: Node): Location;
  readonly body: readonly Compiled[];
}

/** Yields each launch in turn, bound to its memory. */
export function* launchAll(compiled: readonly Compiled[], regions: Regions): Generator<Launch, void, undefined> {
  for (const each of compiled) {
    if (!("loop" in each)) {
      yield bound(each, regions);
      continue;
    }
    const [first] = each.body;
    // Most bodies are one launch, and a tiny one would take less time than making a generator for it.
    const only = each.body.length === 1 && !("loop" in first) ? first : undefined;
    for (const inner of iterations(each, regions)) {
      if (only) yield bound(only, inner);
      else yield* launchAll(each.body, inner);
    }
  }
}

function bound(launch: Launch, { host, remote }: Regions): Launch {
  launch.executable.bind(host, remote);
  return launch;
}

/** The body's regions in each iteration, valid until the next. A window that does not move stays the same block. */
export function* iterations({ loop, locate, body }: CompiledLoop, outer: Regions): Generator<Regions, void, undefined> {
  if (body.length === 0) return;
  const { length, windows } = loop;
  const host = windows.map(({ node, offset }) => {
    const start = locate(node);
    return new BlockWindow(outer.host[start.region] as Block, start.offset + offset);
  });
  const regions = { host };
  for (let i = 0; i < length; i++) {
    yield regions;
    for (let region = 0; region < host.length; region++) host[region] = host[region].movedBy(windows[region].stride);
  }
}

export function disposeLaunches(compiled: readonly Compiled[]): void {
  for (const each of compiled) {
    if ("loop" in each) disposeLaunches(each.body);
    else each.executable.dispose();
  }
}

/** The rest of a block, from an offset. It owns no memory. */
class BlockWindow implements Block {
  readonly #block: Block;
  readonly #offset: number;

  constructor(block: Block, offset: number) {
    this.#block = block;
    this.#offset = offset;
  }

  get byteLength(): number {
    return this.#block.byteLength - this.#offset;
  }

  get wasmAddress(): number | undefined {
    const start = this.#block.wasmAddress;
    return start === undefined ? undefined : start + this.#offset;
  }

  get nativeAddress(): number | undefined {
    const start = this.#block.nativeAddress;
    return start === undefined ? undefined : start + this.#offset;
  }

  movedBy(bytes: number): BlockWindow {
    return bytes === 0 ? this : new BlockWindow(this.#block, this.#offset + bytes);
  }

  bytes(offset: number, length: number): Uint8Array {
    return this.#block.bytes(this.#offset + offset, length);
  }

  clear(): void {
    this.bytes(0, this.byteLength).fill(0);
  }

  free(): void {}
}
