// Node 20 cannot run TypeScript, so the fuzzer and the source that it tests are bundled.
import { join, relative, sep } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { build } from "rolldown";

const root = fileURLToPath(new URL("../..", import.meta.url));

/** Source files find their workers in dist/. */
const locateInBuild = {
  name: "locate-in-build",
  transform: {
    filter: { code: "import.meta.url" },
    handler(code, id) {
      const [top, ...rest] = relative(root, id).split(sep);
      if (top !== "src") return null;
      const url = pathToFileURL(join(root, "dist", ...rest).replace(/\.ts$/, ".js"));
      return code.replaceAll("import.meta.url", JSON.stringify(url.href));
    },
  },
};

/** Gives the path of the bundle of one of this folder's files. */
export async function bundled(name) {
  const file = join(root, "dist/fuzz", `${name}.js`);
  await build({
    input: join(root, "test/fuzz", `${name}.ts`),
    platform: "node",
    resolve: { alias: { "ggml-ts/train": join(root, "src/train/index.ts"), "ggml-ts": join(root, "src/index.ts") } },
    plugins: [locateInBuild],
    transform: { target: "node20" },
    output: { file, codeSplitting: false, keepNames: true },
  });
  return file;
}
