// CONTRIBUTING.md says how to bring each of these files up to date.
import { describe, expect, test } from "vitest";
import { createProgram } from "../../src/cli/program.js";
import { entryPoints } from "./declarations.js";
import { flagsReport, typesReport } from "./promises.js";
import { commandPage, contentsPage, listingPage, pageOf, referencePage } from "./reference.js";

const entries = entryPoints();

describe("the promised API", () => {
  test("has the reported types", () => expect(typesReport(entries)).toMatchFileSnapshot("types.txt"));
  test("has the reported flags", () => expect(flagsReport(createProgram())).toMatchFileSnapshot("flags.txt"));

  test.each(entries)("has no value in $specifier that its types leave out", async ({ specifier, exports }) => {
    const values = exports.filter(({ kind, isTypeOnly }) => kind !== "type" && !isTypeOnly).map(({ name }) => name);
    expect(Object.keys(await import(specifier)).sort()).toEqual(values.sort());
  });
});

describe("the generated manual", () => {
  test.each(entries)("describes $specifier", async (entry) => {
    const text = entry.specifier.endsWith("compat") ? listingPage(entry) : referencePage(entry, entries);
    await expect(text).toMatchFileSnapshot(`../../docs/api/${pageOf(entry)}`);
  });
  test("has a page of contents", () => expect(contentsPage(entries)).toMatchFileSnapshot("../../docs/api/README.md"));
  test("describes the command", () =>
    expect(commandPage(createProgram())).toMatchFileSnapshot("../../docs/api/command.md"));
});
