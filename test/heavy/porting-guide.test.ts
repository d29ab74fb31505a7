import { execFile } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { installedProject, ROOT } from "../api/installed.js";

const python = process.env.GGML_TS_PYTHON;
const project = installedProject();
const guide = readFileSync(join(ROOT, "docs/porting-pytorch.md"), "utf8");

function blocksIn(language: string): string {
  const blocks = [...guide.matchAll(/^```(\w*)\n(.*?)^```/gms)].filter((block) => block[1] === language);
  return blocks.map((block) => block[2]).join("\n");
}

async function run(program: string, name: string, code: string): Promise<string> {
  writeFileSync(join(project, name), code);
  return (await promisify(execFile)(program, [name], { cwd: project })).stdout;
}

const verdicts = (output: string) => output.match(/^\w+ +\w+(?=:)/gm);

test("the guide to porting from PyTorch runs, and blames the layers that it shows", async ({ skip }) => {
  if (python === undefined) return skip("GGML_TS_PYTHON does not name a Python that has torch");
  await run(python, "record.py", blocksIn("python"));
  const output = await run(process.execPath, "port.mjs", blocksIn("js"));
  expect(verdicts(output)).toEqual(verdicts(blocksIn("")));
  expect(output).toMatch(/^ok +conv.*\nWRONG norm(.*\n){3}(ok.*\n){4}$/);
});
