// Node takes about a millisecond to load each module, so the entry points are replaced by bundles. They share chunks,
// and so one heap. The compiler's other files stay in dist/ for tests of internals, and are not published.
import { existsSync, readFileSync, utimesSync } from "node:fs";
import { basename, dirname, join, posix, relative, resolve, sep } from "node:path";
import { build } from "rolldown";

const TO_DIST = "<to dist>";

/** Modules find workers and data from their own place, so each keeps the URL that it had. */
function keepModuleUrls(dist) {
  return {
    name: "keep-module-urls",
    transform: {
      filter: { code: "import.meta.url" },
      handler(code, id) {
        const path = `${TO_DIST}/${relative(dist, id).replaceAll(sep, "/")}`;
        return code.replaceAll("import.meta.url", `new URL(${JSON.stringify(path)}, import.meta.url).href`);
      },
    },
    renderChunk: (code, { fileName }) => code.replaceAll(TO_DIST, posix.relative(posix.dirname(fileName), ".") || "."),
  };
}

/** FOLDER/browser/NAME.js takes the place of FOLDER/NAME.js. */
function useBrowserForms(dist) {
  return {
    name: "use-browser-forms",
    resolveId(source, importer) {
      if (source.startsWith("node:")) this.error(`${importer} imports ${source}, so it needs a browser form`);
      if (!source.startsWith(".") || !importer?.startsWith(dist)) return null;
      const path = resolve(dirname(importer), source);
      const form = join(dirname(path), "browser", basename(path));
      return dirname(path) !== dist && existsSync(form) ? { id: form, moduleSideEffects: false } : null;
    },
    transform: {
      // Where a browser lacks the symbol, this is the one that compilers of `await using` fall back on.
      filter: { code: "Symbol.asyncDispose" },
      handler: (code) => code.replace(/(?<!")Symbol\.asyncDispose/g, '($& ?? Symbol.for("$&"))'),
    },
  };
}

async function bundleForBrowsers(root, exports) {
  const dist = join(root, "dist");
  const dir = join(dist, "browser");
  // Workers are known by their file's name alone, and a user's bundler must not go looking for those files.
  const define = { "import.meta.url": '"file:///"' };
  const shared = { platform: "browser", plugins: [useBrowserForms(dist)] };
  const output = { dir, minify: true, keepNames: true, comments: false };
  const worker = await build({
    ...shared,
    input: { worker: join(dist, "worker-parts.js") },
    treeshake: { moduleSideEffects: (id) => /worker(-parts)?\.js$/.test(id) },
    transform: { define },
    output: { ...output, format: "iife", codeSplitting: false },
  });
  const entries = Object.values(exports).filter((entry) => entry.browser);
  await build({
    ...shared,
    input: Object.fromEntries(entries.map((entry) => [basename(entry.browser, ".js"), join(root, entry.default)])),
    transform: { define: { ...define, WORKER_TEXT: JSON.stringify(worker.output[0].code) } },
    output: { ...output, chunkFileNames: "chunks/[name]-[hash].js" },
  });
}

export async function bundle(root) {
  const dist = join(root, "dist");
  const { exports, sideEffects, dependencies } = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));
  // First, since the other bundles replace files that this one reads.
  await bundleForBrowsers(root, exports);
  // The files with side effects are the command and the workers.
  const entries = [...Object.values(exports).flatMap((entry) => entry.default ?? []), ...sideEffects];
  await build({
    input: Object.fromEntries(entries.map((path) => [path.slice("./dist/".length, -".js".length), join(root, path)])),
    platform: "node",
    external: Object.keys(dependencies),
    plugins: [keepModuleUrls(dist)],
    output: { dir: dist, chunkFileNames: "chunks/[name]-[hash].js", keepNames: true, comments: false },
  });
  // An incremental compile into dist/ must not take a bundle for the up-to-date output of one file.
  for (const path of entries) utimesSync(join(root, path), 0, 0);
}
