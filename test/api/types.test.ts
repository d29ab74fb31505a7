import { copyFileSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import ts from "typescript";
import { expect, test } from "vitest";
import { installedProject, ROOT } from "./installed.js";

const project = installedProject();
const usage = join(project, "usage.mts");
const entries = ["index", "gguf", "train/index", "models/index", "models/blocks/index"].map((name) =>
  join(project, `node_modules/ggml-ts/dist/${name}.d.ts`),
);
copyFileSync(join(ROOT, "test/api/programs/usage.mts"), usage);

// The manual invites users to copy a built-in family, so none may rest on what the declarations leave out.
const families = join(ROOT, "src/models/architectures");
const copies = readdirSync(families)
  .filter((name) => name !== "index.ts")
  .map((name) => {
    const copy = join(project, name.replace(/ts$/, "mts"));
    const text = readFileSync(join(families, name), "utf8")
      .replace('"../../index.js"', '"ggml-ts"')
      .replace('"../architecture.js"', '"ggml-ts/models"')
      .replace('"../blocks/index.js"', '"ggml-ts/blocks"')
      .replaceAll('.js";', '.mjs";');
    writeFileSync(copy, text);
    return copy;
  });

const program = ts.createProgram([usage, ...copies, ...entries], {
  strict: true,
  target: ts.ScriptTarget.ES2022,
  module: ts.ModuleKind.NodeNext,
  lib: ["lib.es2023.d.ts", "lib.esnext.disposable.d.ts", "lib.dom.d.ts"],
  types: [],
  skipDefaultLibCheck: true,
});

test("typical use and copies of the families type-check, misuse does not, and the declarations are sound", () => {
  const problems = ts
    .getPreEmitDiagnostics(program)
    .map(({ file, messageText }) => `${file?.fileName}: ${ts.flattenDiagnosticMessageText(messageText, " ")}`);
  expect(problems).toEqual([]);
});

test("every type that a public signature mentions can be imported", () => {
  const checker = program.getTypeChecker();
  const resolve = (symbol: ts.Symbol): ts.Symbol =>
    symbol.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(symbol) : symbol;
  const exportsOf = (entry: string): ts.Symbol[] =>
    checker
      .getExportsOfModule(checker.getSymbolAtLocation(program.getSourceFile(entry) as ts.Node) as ts.Symbol)
      .map(resolve);
  const exported = new Set(entries.flatMap(exportsOf));
  const hidden = new Set<string>();
  const visit = (node: ts.Node): void => {
    // The parts of an exported union need no names of their own.
    if (ts.isTypeAliasDeclaration(node) && ts.isUnionTypeNode(node.type)) return;
    const name = ts.isTypeReferenceNode(node)
      ? node.typeName
      : ts.isExpressionWithTypeArguments(node) && node.expression;
    const symbol = name && resolve(checker.getSymbolAtLocation(name) as ts.Symbol);
    if (symbol && !(symbol.flags & ts.SymbolFlags.TypeParameter) && !exported.has(symbol)) {
      if (symbol.declarations?.[0].getSourceFile().fileName.includes("ggml-ts/dist")) hidden.add(symbol.name);
    }
    node.forEachChild(visit);
  };
  for (const symbol of exported) symbol.declarations?.forEach(visit);
  expect([...hidden]).toEqual([]);
});
