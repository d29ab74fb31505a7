import { cpSync, renameSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, inject, onTestFinished, test } from "vitest";
import { launch, serve } from "../browser/support.js";
import { requireTool } from "../support/tools.js";
import { BEST, expectReport, expectSmoke, MODEL, prompt, user, WASM, WITHOUT_KOFFI } from "./expected.js";
import { NODE, ROOT } from "./user.js";

const project = inject("project");
const BEST_WITHOUT_KOFFI = BEST.backend === "native" ? WITHOUT_KOFFI : BEST;

/** Bundles in a copy of the project, which is then moved away, as when a bundle is deployed to another machine. */
async function deploy(bundle: (from: string, to: string) => Promise<void>): Promise<string> {
  const [from, to] = [user.newFolder(), user.newFolder()];
  cpSync(project, from, { recursive: true, filter: (path) => !/\.(bin|tmp|gguf.*)$/.test(path) });
  await bundle(from, to);
  renameSync(from, `${from} moved`);
  return to;
}

function addKoffi(folder: string): void {
  for (const name of ["node_modules/koffi", "node_modules/@koromix"]) {
    cpSync(join(project, name), join(folder, name), { recursive: true });
  }
}

const webpack = (options: object) => async (context: string, path: string) => {
  // Its minifier would take a quarter of a minute. esbuild's is tested instead.
  const config = { mode: "production", context, optimization: { minimize: false }, performance: false, ...options };
  const output = { path, module: "experiments" in options };
  const stats = await promisify(requireTool("webpack"))({ ...config, output });
  expect(stats.toJson({ all: false, errors: true, warnings: true })).toMatchObject({ errors: [], warnings: [] });
};

test("webpack for Node has threads, and native code once koffi is beside it", async () => {
  const folder = await deploy(webpack({ entry: "./import.mjs", target: "node" }));
  await expectSmoke(folder, [NODE, "main.js"], [BEST_WITHOUT_KOFFI]);
  addKoffi(folder);
  await expectSmoke(folder, [NODE, "main.js"], [BEST]);
});

test("webpack for Node, as esm", async () => {
  const folder = await deploy(
    webpack({ entry: "./import.mjs", target: "node20", experiments: { outputModule: true } }),
  );
  addKoffi(folder);
  await expectSmoke(folder, [NODE, "main.mjs"], [BEST]);
});

for (const [format, name] of Object.entries({ esm: "main.mjs", cjs: "main.cjs" })) {
  test(`esbuild for Node, as ${format}`, async () => {
    const folder = await deploy(async (from, to) => {
      const files = { entryPoints: [join(from, "import.mjs")], outfile: join(to, name) };
      const options = { bundle: true, minify: true, platform: "node", format };
      expect(requireTool("esbuild").buildSync({ ...files, ...options }).warnings).toEqual([]);
    });
    addKoffi(folder);
    await expectSmoke(folder, [NODE, name], [BEST]);
  });
}

test("a page decodes MP3 with the package that it bundles and registers", async () => {
  const root = await deploy(async (from, to) => {
    const contents = `import { openRecording, registerAudioDecoder } from "ggml-ts/models";
      const lengthOf = async () => (await (await openRecording(new URL("clip.mp3", location))).read()).length;
      globalThis.run = async () => {
        const refusal = await lengthOf().catch((error) => error.message);
        registerAudioDecoder(await import("mpg123-decoder"));
        return [refusal, await lengthOf()];
      };`;
    const options = { bundle: true, outfile: join(to, "main.js"), nodePaths: [join(ROOT, "node_modules")] };
    requireTool("esbuild").buildSync({ stdin: { contents, resolveDir: from }, ...options });
  });
  cpSync(join(ROOT, "test/fixtures/speech/compressed/constant.mp3"), join(root, "clip.mp3"));
  const routes = { "/": '<meta charset="utf-8"><script src="main.js"></script>' };
  const [site, browser] = await Promise.all([serve({ root, isolated: true, routes }), launch()]);
  onTestFinished(async () => void (await Promise.all([site.close(), browser.close()])));
  const page = await browser.newPage();
  await page.goto(site.url);
  expect(await page.evaluate("run()")).toEqual([expect.stringContaining("registerAudioDecoder"), 6400]);
});

test("webpack for the web", async () => {
  const root = await deploy(webpack({ entry: "./page.mjs", target: "web" }));
  cpSync(MODEL, join(root, "model"), { recursive: true });
  const routes = { "/": '<script src="main.js"></script>' };
  const [site, browser] = await Promise.all([serve({ root, isolated: true, routes }), launch()]);
  onTestFinished(async () => void (await Promise.all([site.close(), browser.close()])));
  const page = await browser.newPage();
  await page.goto(site.url);
  const options = { backends: ["wasm"], model: "model/", prompt };
  expectReport(await page.evaluate(`smoke(${JSON.stringify(options)})`), [WASM]);
});
