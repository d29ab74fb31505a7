// Node takes about a millisecond to load each module, so the entry points are replaced by bundles. They share chunks,
// and so one heap. The compiler's other files stay in dist/ for tests of internals, and are not published.
import { readFileSync, utimesSync } from "node:fs";
import { join, posix, relative, sep } from "node:path";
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

export async function bundle(root) {
  const dist = join(root, "dist");
  const { exports, sideEffects, dependencies } = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));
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
