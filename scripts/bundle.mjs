// Node takes about a millisecond to load each module, so the entry points are replaced by bundles. They share chunks,
// and so one heap. The compiler's other files stay in dist/ for tests of internals, and are not published.
import { existsSync, readFileSync, utimesSync, writeFileSync } from "node:fs";
import { basename, dirname, join, posix, relative, resolve, sep } from "node:path";
import { build } from "rolldown";

const TO_DIST = "<to dist>";
const WORKER_URL = /new URL\("(\.\/[\w-]*worker\.js)", import\.meta\.url\)/g;
const TEXT_OF = "\0text of ";

/** A script that needs no file of its own, and runs whether it is taken for CommonJS or for a module. */
async function bundleWorker(path) {
  const { output } = await build({
    input: path,
    platform: "node",
    transform: { define: { "import.meta.url": "undefined" } },
    output: { format: "cjs", codeSplitting: false, minify: true, keepNames: true, comments: false },
    write: false,
  });
  const text = `(function(require){${output[0].code}})(process.getBuiltinModule)`;
  // Tests of the source start their workers from dist/, and one file starts sooner than many.
  writeFileSync(path, text);
  return text;
}

/** A user's bundler would leave a worker's file behind, so its text takes the place of its URL. */
function embedWorkers() {
  return {
    name: "embed-workers",
    transform: {
      filter: { code: "worker.js" },
      handler(code, id) {
        const [url, name] = [...code.matchAll(WORKER_URL)].at(0) ?? [];
        if (!url) return null;
        const source = JSON.stringify(TEXT_OF + resolve(dirname(id), name));
        return `import workerText from ${source};\n${code.replaceAll(url, "workerText")}`;
      },
    },
    resolveId: { filter: { id: /text of / }, handler: (id) => id },
    load: {
      filter: { id: /text of / },
      handler: async (id) => `export default ${JSON.stringify(await bundleWorker(id.slice(TEXT_OF.length)))}`,
    },
  };
}

/** The command finds its data from its modules' own places, so each keeps the URL that it had. */
function keepModuleUrls(dist) {
  return {
    name: "keep-module-urls",
    transform: {
      filter: { id: /[\\/]dist[\\/]cli[\\/]/, code: "import.meta.url" },
      handler(code, id) {
        const path = `${TO_DIST}/${relative(dist, id).replaceAll(sep, "/")}`;
        return code.replaceAll("import.meta.url", `new URL(${JSON.stringify(path)}, import.meta.url).href`);
      },
    },
    renderChunk: (code, { fileName }) => code.replaceAll(TO_DIST, posix.relative(posix.dirname(fileName), ".") || "."),
  };
}

/** Indentation is 70 kB of the package. Our source has no tabs, so none that starts a line belongs to a string. */
function dropIndentation() {
  return {
    name: "drop-indentation",
    generateBundle(_, chunks) {
      for (const chunk of Object.values(chunks)) chunk.code = chunk.code.replace(/^\t+/gm, "");
    },
  };
}

/** FOLDER/browser/NAME.js takes the place of FOLDER/NAME.js. */
function useBrowserTwins(dist) {
  return {
    name: "use-browser-twins",
    resolveId(source, importer) {
      if (source.startsWith("node:")) this.error(`${importer} imports ${source}, so it needs a browser twin`);
      if (!source.startsWith(".") || !importer?.startsWith(dist)) return null;
      const path = resolve(dirname(importer), source);
      const twin = join(dirname(path), "browser", basename(path));
      return dirname(path) !== dist && existsSync(twin) ? { id: twin, moduleSideEffects: false } : null;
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
  const shared = { platform: "browser", plugins: [useBrowserTwins(dist)] };
  // A page downloads this, so functions lose their names. Messages show those of classes.
  const keepNames = { class: true, function: false };
  const output = { dir, minify: { compress: { keepNames }, mangle: { keepNames } }, comments: false };
  const worker = await build({
    ...shared,
    input: { worker: join(dist, "worker-entry.js") },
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
  const { exports, bin, dependencies } = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));
  // First, since the other bundles replace files that this one reads.
  await bundleForBrowsers(root, exports);
  const entries = [...Object.values(exports).flatMap((entry) => entry.default ?? []), ...Object.values(bin)];
  await build({
    input: Object.fromEntries(entries.map((path) => [path.slice("./dist/".length, -".js".length), join(root, path)])),
    platform: "node",
    external: Object.keys(dependencies),
    plugins: [embedWorkers(), keepModuleUrls(dist), dropIndentation()],
    output: {
      dir: dist,
      chunkFileNames: "chunks/[name]-[hash].js",
      keepNames: true,
      // Only local variables are renamed, and statements stay apart, so a stack trace still has its names and lines.
      minify: {
        compress: { keepNames: { function: true, class: true }, sequences: false, joinVars: false },
        mangle: { toplevel: false, keepNames: true },
        codegen: { removeWhitespace: false },
      },
      comments: false,
    },
  });
  // An incremental compile into dist/ must not take a bundle for the up-to-date output of one file.
  for (const path of entries) utimesSync(join(root, path), 0, 0);
}
