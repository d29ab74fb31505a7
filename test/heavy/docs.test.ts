// The manual's examples that need Python, and those that say what a real model prints.
import { execFile } from "node:child_process";
import { copyFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, type TestContext, test } from "vitest";
import { runCommand, shellLinesIn } from "../docs/commands.js";
import { codeIn, isAsStated, PAGES } from "../docs/pages.js";
import { claimsIn, programsThatNeed, runProgram } from "../docs/programs.js";
import { addFilesNamedIn, emptyProject, repositoryIn } from "../docs/stand-ins.js";
import { needsModel } from "../support/skips.js";
import { pythonPath, required } from "../support/tools.js";

const CLIP = "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0880.wav";
const python = pythonPath();

const verdicts = (output: string) => output.match(/^\w+ +\w+(?=:)/gm);

test.for(programsThatNeed("Python"))("$title runs, and blames the layers that it shows", async (program) => {
  const folder = emptyProject();
  writeFileSync(join(folder, "record.py"), codeIn(program.page, "python"));
  await promisify(execFile)(python, ["record.py"], { cwd: folder });
  const { stdout, untrue } = await runProgram(program, folder);
  expect(untrue).toEqual([]);
  expect(verdicts(stdout)).toEqual(verdicts(codeIn(program.page, "")));
  expect(stdout).toMatch(/^ok +conv.*\nWRONG norm(.*\n){3}(ok.*\n){4}$/);
});

async function realProject(code: string, context: TestContext): Promise<string> {
  const model = `hf:${repositoryIn(code)}`;
  await needsModel(context, model);
  const folder = emptyProject();
  if (code.includes("clip.wav")) copyFileSync(required(CLIP), join(folder, "clip.wav"));
  await addFilesNamedIn(code, folder);
  return folder;
}

const programs = programsThatNeed("nothing").filter((each) => repositoryIn(each.code) && claimsIn(each).length > 0);
test.for(programs)("$title prints what it says", async (program, context) => {
  expect((await runProgram(program, await realProject(program.code, context))).untrue).toEqual([]);
});

const lines = PAGES.flatMap(shellLinesIn).filter(({ text, output }) => repositoryIn(text) && output !== undefined);
test.for(lines)("$title prints what it says", async ({ text, output = "" }, context) => {
  const stdout = await runCommand(text, await realProject(text, context));
  expect(isAsStated(stdout, output), stdout).toBe(true);
});

test("the manual has examples of each of these kinds", () => {
  expect([programsThatNeed("Python"), programs, lines].map(({ length }) => length)).not.toContain(0);
});
