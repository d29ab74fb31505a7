import { fileURLToPath, pathToFileURL } from "node:url";
import { defineConfig, type Plugin } from "vitest/config";
import { skipReporter } from "./test/support/skip-reporter.js";

const source = fileURLToPath(new URL("src/", import.meta.url)).replaceAll("\\", "/");
const built = fileURLToPath(new URL("dist/", import.meta.url));

/** Tests run the TypeScript source, but a worker thread needs JavaScript: source files locate theirs in dist/. */
const locateInBuild: Plugin = {
  name: "locate-in-build",
  enforce: "pre",
  transform(code, id) {
    if (!id.startsWith(source) || !code.includes("import.meta.url")) return null;
    const url = pathToFileURL(built + id.slice(source.length).replace(/\.ts$/, ".js"));
    return { code: code.replaceAll("import.meta.url", JSON.stringify(url.href)), map: null };
  },
};

const inTest = (...names: string[]) => names.map((name) => `test/${name}.test.ts`);

/** Long sweeps, and tests that start many processes. `npm test` leaves them to `npm run test:sweeps`. */
const SWEEPS = inTest(
  "kernels/{attention-gradient,convolution,pool}",
  "api/{memory-saving,types}",
  "cli/{bench,chat,destinations,encoders,finetune,run,streams,test-ops,train}",
  "compat/{opt,api/allocator,api/finite-differences,api/gradients}",
  "docs/{char-lm,commands,examples}",
  "formats/download",
  "fuzz/*",
  "kernels/{cumsum,fft,language-control,map-layouts,math64,matmul-f64,packing,quantized,recurrence,sort,triangular}",
  "models/{attend,chat-template,experts,long-jobs,model-files,state,token-limits}",
  "ops/{experts,f64-in-parts,gradients,matmul-broadcast,pytorch-layouts,quantising,regressions}",
  "plan/scaling",
  "quantize/encoders",
  "runtime/processes",
  "train/{accuracy,processes,pytorch-layers,unused-parameters}",
);

/** These mock a module, or count what the process holds. All other unit tests share their workers' imports and JIT code. */
const ISOLATED = inTest(
  "api/{first-run,lifetime}",
  "compat/{opt-datasets,api/scheduler,api/tensors}",
  "formats/replace-file",
  "models/{abandoning,declaration,registry,speech-windows}",
  "plan/planner",
  "runtime/*",
);

// The servers of these tests are on loopback, where a developer's proxy could not reach them.
const selfContained = { env: { no_proxy: "*" }, testTimeout: 120_000 };

export default defineConfig({
  plugins: [locateInBuild],
  resolve: {
    alias: [
      { find: /^ggml-ts$/, replacement: `${source}index.ts` },
      { find: /^ggml-ts\/gguf$/, replacement: `${source}gguf.ts` },
      { find: /^ggml-ts\/blocks$/, replacement: `${source}models/blocks/index.ts` },
      { find: /^ggml-ts\/(\w+)$/, replacement: `${source}$1/index.ts` },
    ],
  },
  test: {
    // Vitest would keep a core free, which on two cores doubles the wait.
    maxWorkers: "100%",
    reporters: ["default", skipReporter],
    projects: [
      {
        extends: true,
        test: {
          name: "unit",
          include: ["test/**/*.test.ts"],
          exclude: ["test/{heavy,webgpu,browser,install,windows}/**", ...SWEEPS, ...ISOLATED],
          ...selfContained,
          isolate: false,
        },
      },
      { extends: true, test: { name: "unit-isolated", include: ISOLATED, exclude: SWEEPS, ...selfContained } },
      { extends: true, test: { name: "sweeps", include: SWEEPS, ...selfContained } },
      ...["interpreted", "bochs"].map((name) => ({
        extends: true as const,
        test: {
          name,
          include: ["test/kernels/*.test.ts", "test/quantize/encoders.test.ts"],
          env: { GGML_TS_TEST_EMULATOR: name },
          testTimeout: 600_000,
        },
      })),
      {
        extends: true,
        test: {
          name: "webgpu",
          include: [
            "test/webgpu/*.test.ts",
            "test/ops/{accuracy,exact-64-bit,pytorch,pytorch-layouts,regressions,quantised-cache}.test.ts",
            "test/reports/op-support.test.ts",
            "test/train/{pytorch-layers,unused-parameters}.test.ts",
            "test/api/{state,random,custom-op,scan}.test.ts",
            "test/models/state.test.ts",
          ],
          env: { GGML_TS_TEST_GPU: "1" },
          testTimeout: 600_000,
        },
      },
      {
        extends: true,
        test: {
          name: "browser",
          include: ["test/browser/*.test.ts"],
          testTimeout: 300_000,
          hookTimeout: 300_000,
          fileParallelism: false,
        },
      },
      {
        test: {
          name: "install",
          include: ["test/install/*.test.ts"],
          globalSetup: "test/install/setup.ts",
          // Every file at once, so that the long install from git does not start last.
          maxWorkers: 4,
          sequence: { groupOrder: 1 },
          testTimeout: 600_000,
        },
      },
      {
        extends: true,
        test: {
          name: "heavy",
          include: ["test/heavy/**/*.test.ts"],
          testTimeout: 900_000,
          hookTimeout: 900_000,
          fileParallelism: false,
        },
      },
    ],
  },
});
