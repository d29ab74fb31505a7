// whisper.cpp and faster-whisper. Each way of each runs in a Python process of its own, which is whisper.py.
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import type { Runnable } from "../measure.js";
import { cachedFolder, cpuTag } from "./builds.js";
import { findPython } from "./pytorch.js";

const SCRIPT = fileURLToPath(new URL("whisper.py", import.meta.url));
const PACKAGES = ["pywhispercpp==1.5.1", "faster-whisper==1.2.1", "ctranslate2==4.9.5"];
/** pywhispercpp's wheel is built for AVX2 alone, and without llamafile's GEMM, so whisper.cpp is built from its source. */
const CMAKE_ARGS = "-DGGML_NATIVE=ON -DGGML_LLAMAFILE=ON -DWHISPER_BUILD_EXAMPLES=OFF";

export interface WhisperPeer {
  readonly name: string;
  readonly version: string;
  /** Each way to run it, with the environment that chooses that way. */
  readonly ways: Readonly<Record<string, Readonly<Record<string, string>>>>;
}

export const WHISPER_CPP: WhisperPeer = { name: "whisper.cpp", version: "1.8.5", ways: { flash: {}, "no flash": {} } };
export const FASTER_WHISPER: WhisperPeer = {
  name: "faster-whisper",
  version: "1.2.1",
  ways: process.arch === "x64" ? { oneDNN: { CT2_USE_MKL: "0" }, MKL: { CT2_USE_MKL: "1" } } : { "": {} },
};

function packages(): string {
  return cachedFolder(`whisper-peers-${cpuTag()}`, "pip, a C++ compiler and five CPU minutes", (run) => {
    const flags = ["--quiet", "--no-compile", "--no-cache-dir", "--no-binary=pywhispercpp", "--target=packages"];
    run("env", `CMAKE_ARGS=${CMAKE_ARGS}`, findPython(), "-m", "pip", "install", ...flags, ...PACKAGES);
    return "packages";
  });
}

function weights(model: string): string {
  return cachedFolder(`${model.replace("/", "-")}-for-peers`, "transformers and gguf", (run) => {
    // The peers' packages come last, so that transformers finds its own versions of what both have.
    const program = `import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_path(${JSON.stringify(SCRIPT)})`;
    run(findPython(), "-c", program, "convert", model, "weights", packages());
    return "weights";
  });
}

export interface Transcriber extends Runnable {
  readonly way: string;
  /** That of the last run. */
  text(): string;
  dispose(): unknown;
}

interface Work {
  readonly model: string;
  readonly type: string;
  readonly threads: number;
  /** A file of f32 samples at 16 kHz. */
  readonly audio: string;
}

export function startWays({ name, ways }: WhisperPeer, { model, type, threads, audio }: Work): Transcriber[] {
  const [python, folder, PYTHONPATH] = [findPython(), weights(model), packages()];
  return Object.entries(ways).map(([way, settings]) => {
    // -S hides the environment's own packages, since CTranslate2 would load PyTorch and its threads.
    const child = spawn(python, ["-S", SCRIPT, "serve", name, folder, type, String(threads), way, audio], {
      stdio: ["pipe", "pipe", "pipe"],
      env: { ...process.env, ...settings, PYTHONPATH, LD_LIBRARY_PATH: PYTHONPATH, OPENBLAS_NUM_THREADS: "1" },
    });
    const replies = createInterface(child.stdout)[Symbol.asyncIterator]();
    let [text, log] = ["", ""];
    child.stderr.on("data", (part) => {
      log = `${log}${part}`.slice(-1000);
    });
    // If it has died, the missing reply says so.
    child.stdin.on("error", () => {});
    async function run(): Promise<number> {
      child.stdin.write("\n");
      const { done, value } = await replies.next();
      if (done) throw new Error(`${name} ended: ${log}`);
      const reply = JSON.parse(value);
      text = reply.text;
      return reply.seconds;
    }
    return { way, run, repeat: run, text: () => text, dispose: () => child.stdin.end() };
  });
}
