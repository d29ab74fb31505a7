// PyTorch, in one Python process that waits for its turns. Requests are lines of JSON, and tensors travel as files.
import { spawn, spawnSync } from "node:child_process";
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import type { Socket } from "node:net";
import { homedir, tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import type { Contender } from "../measure.js";
import type { PortStep } from "../ports/contender.js";
import type { Step } from "../workloads.js";
import type { Peer } from "./peer.js";

const SCRIPT = fileURLToPath(new URL("pytorch.py", import.meta.url));
const VERSIONS = fileURLToPath(new URL("../../test/oracles/requirements.txt", import.meta.url));
const PACKAGES = ["torch", "numpy", "transformers", "timm"];
const HAS_TORCH = `import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ${JSON.stringify(PACKAGES)})))`;
/** glibc would map each large result anew, and PyTorch would pay for its page faults on every run. */
const KEEP_MEMORY = { MALLOC_MMAP_MAX_: "0", MALLOC_TRIM_THRESHOLD_: String(2 ** 32) };

function succeeds(command: string, ...args: string[]): boolean {
  return spawnSync(command, args, { stdio: ["ignore", 2, 2] }).status === 0;
}

/** Without GGML_TS_PYTHON, the environment that .ci/run makes for the oracles. */
export function findPython(): string {
  const chosen = process.env.GGML_TS_PYTHON;
  if (chosen) {
    if (succeeds(chosen, "-c", HAS_TORCH)) return chosen;
    throw new Error(`GGML_TS_PYTHON is ${chosen}, which is not a Python with ${PACKAGES.join(", ")}`);
  }
  const folder = join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "ggml-ts-oracles");
  const [python, pip] = [join(folder, "bin/python"), join(folder, "bin/pip")];
  if (succeeds(python, "-c", HAS_TORCH)) return python;
  console.error(`bench: installing PyTorch in ${folder}`);
  const hasPip = existsSync(pip) || succeeds("python3", "-m", "venv", folder);
  if (hasPip && succeeds(pip, "install", "--quiet", "--constraint", VERSIONS, ...PACKAGES)) return python;
  throw new Error(`it could not be installed in ${folder}; set GGML_TS_PYTHON to a Python that has it`);
}

type Call = <Reply>(method: string, ...args: unknown[]) => Promise<Reply>;

/** The child holds this process open only during a call, and ends when its input does. */
function start(python: string): Call {
  const child = spawn(python, [SCRIPT], {
    stdio: ["pipe", "pipe", "inherit"],
    env: {
      ...process.env,
      ...KEEP_MEMORY,
      PYTHONDONTWRITEBYTECODE: "1",
      PYTHONWARNINGS: "ignore::FutureWarning",
      HF_HUB_DISABLE_PROGRESS_BARS: "1",
      TRANSFORMERS_VERBOSITY: "error",
    },
  });
  const replies = createInterface(child.stdout)[Symbol.asyncIterator]();
  const output = child.stdout as Socket;
  child.unref();
  // If it has died, the missing reply says so.
  child.stdin.on("error", () => {});
  return async (method, ...args) => {
    output.ref();
    child.stdin.write(`${JSON.stringify([method, ...args])}\n`);
    const { done, value } = await replies.next();
    if (done) throw new Error(`Python ended during "${method}"`);
    output.unref();
    return JSON.parse(value);
  };
}

async function inFolder<T>(use: (folder: string) => Promise<T>): Promise<T> {
  const folder = mkdtempSync(join(tmpdir(), "ggml-ts-bench-"));
  return use(folder).finally(() => rmSync(folder, { recursive: true }));
}

/** The same tree, with the path of a file in the place of each array of bytes. */
function withFiles(tree: unknown, folder: string): unknown {
  let files = 0;
  const text = JSON.stringify(tree, (_, value) => {
    if (!(value instanceof Uint8Array)) return value;
    const path = join(folder, String(files++));
    writeFileSync(path, value);
    return path;
  });
  return JSON.parse(text);
}

function contender(call: Call, label: string): Contender {
  function read(path: string): Float32Array | Float64Array {
    const { buffer } = new Uint8Array(readFileSync(path));
    return path.endsWith(".f64") ? new Float64Array(buffer) : new Float32Array(buffer);
  }
  return {
    label,
    run: () => call("repeat", label, 0),
    repeat: (milliseconds) => call("repeat", label, milliseconds / 1000),
    rest: () => call("rest"),
    results: () => inFolder(async (folder) => (await call<string[]>("results", label, folder)).map(read)),
    dispose: () => call("dispose", label),
  };
}

export interface PyTorch extends Peer {
  prepare(work: { readonly steps: readonly (Step | PortStep)[] }, threads: number): Promise<Contender[]>;
}

export async function pytorchPeer(): Promise<PyTorch> {
  const call = start(findPython());
  return {
    name: "PyTorch",
    version: await call("version"),
    async prepare({ steps: [step] }, threads) {
      const labels = await inFolder((folder) => call<string[]>("prepare", withFiles(step, folder), threads));
      return labels.map((label) => contender(call, label));
    },
  };
}
