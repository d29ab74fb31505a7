// One side of the model rows, in a process of its own. It answers the messages of ../sides.ts, and times itself.
import { existsSync, renameSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { quiesce } from "../measure.js";
import type { Feeding, Sequence, SequenceOptions } from "../sequence.js";

type Open = (options: SequenceOptions) => Sequence | Promise<Sequence>;

async function ggmlTs(folder: string): Promise<Open> {
  const entry = (path: string): string => pathToFileURL(join(folder, "dist", path)).href;
  const { openDevice }: typeof import("ggml-ts") = await import(entry("index.js"));
  const { loadModel }: typeof import("ggml-ts/models") = await import(entry("models/index.js"));
  return async ({ path, contextLength, threads, backend }) => {
    const device = await openDevice({ backend: backend ?? "native", threads });
    const session = (await loadModel(device, path)).createSession({ contextLength });
    let logits: Float32Array;
    return {
      way: "",
      async feed(tokens) {
        logits = await session.feed(tokens);
      },
      logits: () => logits,
      truncate: (length) => session.truncate(length),
      dispose: () => device.dispose(),
    };
  };
}

const LIBRARIES = {
  ggmlTs,
  async llama(): Promise<Open> {
    const { LlamaSession } = await import("../peers/llama.js");
    return (options) => new LlamaSession(options);
  },
  ikLlama: async (): Promise<Open> => (await import("../peers/ik-llama.js")).openIkLlama,
};
export type Library = keyof typeof LIBRARIES;

let open: Open;
const sequences: Sequence[] = [];

const methods = {
  async load(library: Library, folder: string): Promise<void> {
    open = await LIBRARIES[library](folder);
  },
  async open(options: SequenceOptions): Promise<{ id: number; way: string }> {
    const sequence = await open(options);
    return { id: sequences.push(sequence) - 1, way: sequence.way };
  },
  /** A side that can store its cache computes it only once. */
  async fill(id: number, tokens: readonly number[], file: string): Promise<void> {
    const { state } = sequences[id];
    if (state && existsSync(file)) return void state.restore(file);
    await sequences[id].feed(tokens);
    if (!state) return;
    state.save(`${file}.${process.pid}`);
    renameSync(`${file}.${process.pid}`, file);
  },
  /** Runs it at least once, and gives the mean seconds per run. */
  async repeat(id: number, { depth, batches }: Feeding, milliseconds: number): Promise<number> {
    const start = performance.now();
    for (let runs = 1; ; runs++) {
      sequences[id].truncate(depth);
      for (const batch of batches) await sequences[id].feed(batch);
      const elapsed = performance.now() - start;
      if (elapsed >= milliseconds) return elapsed / runs / 1000;
    }
  },
  async rest(id: number): Promise<void> {
    sequences[id].rest?.();
    await quiesce();
  },
  logits: async (id: number): Promise<Float32Array> => sequences[id].logits(),
};
export type Methods = typeof methods;
export type Reply = { readonly value: unknown } | { readonly error: string };

process.on("message", ([method, ...args]: [keyof Methods, ...unknown[]]) => {
  const reply = (message: Reply): unknown => process.send?.(message);
  (methods[method] as (...args: unknown[]) => Promise<unknown>)(...args).then(
    (value) => reply({ value }),
    (error: Error) => reply({ error: error.message }),
  );
});
process.on("disconnect", () => process.exit());
