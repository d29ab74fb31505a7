// The sides of the model rows. Each runs in a process of its own, which is programs/sequences.ts.
import { type ChildProcess, fork } from "node:child_process";
import { fileURLToPath } from "node:url";
import type { Runnable } from "./measure.js";
import {
  IK_LLAMA_VERSION,
  ikLlamaLibraries,
  LLAMA_VERSION,
  llamaLibraries,
  RELEASE_COMMIT,
  REPOSITORY,
  releasePackage,
} from "./peers/builds.js";
import type { Library, Methods, Reply } from "./programs/sequences.js";
import type { Feeding, SequenceOptions, Switch } from "./sequence.js";

export interface Side {
  readonly name: string;
  readonly version: string;
  readonly library: Library;
  /** Builds or downloads it, the first time. */
  folder(): string;
  readonly switches: readonly Switch[];
}

export const OURS: Side = { name: "ggml-ts", version: "", library: "ggmlTs", folder: () => REPOSITORY, switches: [] };
export const RELEASE: Side = { ...OURS, name: "the last release", version: RELEASE_COMMIT, folder: releasePackage };
export const LLAMA: Side = {
  name: "llama.cpp",
  version: LLAMA_VERSION,
  library: "llama",
  folder: llamaLibraries,
  switches: ["repack", "flash"],
};
export const IK_LLAMA: Side = {
  name: "ik_llama.cpp",
  version: IK_LLAMA_VERSION,
  library: "ikLlama",
  folder: ikLlamaLibraries,
  switches: ["repack", "flash", "fused up-gate", "merged QKV"],
};

export interface RemoteSequence {
  readonly side: Side;
  readonly way: string;
  /** Its runs are timed in its own process. */
  runner(feeding: Feeding): Required<Runnable>;
  logits(): Promise<Float32Array>;
}

const KEPT_LOG = 1000;

export class SideProcess implements AsyncDisposable {
  readonly #side: Side;
  readonly #child: ChildProcess;
  readonly #ended: Promise<Reply>;

  private constructor(side: Side) {
    this.#side = side;
    this.#child = fork(fileURLToPath(new URL("programs/sequences.ts", import.meta.url)), {
      cwd: fileURLToPath(new URL(".", import.meta.url)),
      execArgv: ["--import", "tsx"],
      serialization: "advanced",
      stdio: ["ignore", "ignore", "pipe", "ipc"],
    });
    let log = "";
    this.#child.stderr?.on("data", (text) => {
      log = `${log}${text}`.slice(-KEPT_LOG);
    });
    this.#ended = new Promise((resolve) => {
      this.#child.on("error", ({ message }) => resolve({ error: message }));
      this.#child.on("close", (code, signal) => resolve({ error: `its process ended with ${signal ?? code}\n${log}` }));
    });
  }

  static async start(side: Side): Promise<SideProcess> {
    const folder = side.folder();
    const started = new SideProcess(side);
    await started.#call("load", side.library, folder).catch(async (error) => {
      await started[Symbol.asyncDispose]();
      throw error;
    });
    return started;
  }

  /** The model stays loaded as long as the process lasts, and its cache starts with the `past` tokens. */
  async open(options: SequenceOptions, past: readonly number[] = []): Promise<RemoteSequence> {
    const side = this.#side;
    const { id, way } = await this.#call("open", options);
    // Without flash attention, the values are stored transposed.
    const layout = options.switches.includes("flash") ? "flash" : "plain";
    const file = `${options.path}.${side.library}-${side.version}-${layout}-${past.length}.state`;
    if (past.length > 0) await this.#call("fill", id, past, file);
    const rest = (): Promise<void> => this.#call("rest", id);
    await rest();
    return {
      side,
      way,
      runner: (feeding) => ({
        run: () => this.#call("repeat", id, feeding, 0),
        repeat: (milliseconds) => this.#call("repeat", id, feeding, milliseconds),
        rest,
      }),
      logits: () => this.#call("logits", id),
    };
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#child.kill();
    await this.#ended;
  }

  async #call<M extends keyof Methods>(
    method: M,
    ...args: Parameters<Methods[M]>
  ): Promise<Awaited<ReturnType<Methods[M]>>> {
    const answered = new Promise<Reply>((resolve) => this.#child.once("message", resolve));
    this.#child.send([method, ...args]);
    const reply = await Promise.race([answered, this.#ended]);
    if ("error" in reply) throw new Error(`${this.#side.name}: ${reply.error}`);
    return reply.value as Awaited<ReturnType<Methods[M]>>;
  }
}

const loadable = new Map<Side, boolean>();

/** Why a side cannot be loaded is explained the first time. */
export async function canLoad(side: Side): Promise<boolean> {
  if (!loadable.has(side)) {
    const explain = (error: Error): undefined => void console.error(`bench: ${side.name} is missing: ${error.message}`);
    const started = await SideProcess.start(side).catch(explain);
    await started?.[Symbol.asyncDispose]();
    loadable.set(side, started !== undefined);
  }
  return loadable.get(side) === true;
}

/** Gives `use` a way to start processes, and ends them all afterwards. */
export async function withProcesses<T>(use: (start: (side: Side) => Promise<SideProcess>) => Promise<T>): Promise<T> {
  const processes: SideProcess[] = [];
  try {
    return await use(async (side) => {
      processes.push(await SideProcess.start(side));
      return processes[processes.length - 1];
    });
  } finally {
    for (const each of processes) await each[Symbol.asyncDispose]();
  }
}
