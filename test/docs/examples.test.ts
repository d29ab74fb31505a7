// The code in the manual and in examples/. docs/testing.md has the rules for a block.
import { execFile } from "node:child_process";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { describe, expect, test } from "vitest";
import { ROOT } from "../api/installed.js";
import { engines } from "../support/kernels.js";
import { parsePage } from "./pages.js";
import { claimsIn, PROGRAMS, programsIn, programsThatNeed, runProgram, typeErrors } from "./programs.js";
import { addFilesNamedIn, emptyProject, mockHubFor, repositoryIn } from "./stand-ins.js";

const FILES = readdirSync(join(ROOT, "examples"));
const madeUp = (...blocks: string[]) =>
  programsIn(parsePage("docs/made-up.md", blocks.map((code) => `\`\`\`ts\n${code}\n\`\`\`\n`).join("")));

test("every example has the right types, and a wrong one is found", () => {
  const wrong = madeUp('import { zeros } from "ggml-ts";', "zeros([2]).relux();");
  const errors = typeErrors(
    [...PROGRAMS, ...wrong],
    FILES.map((name) => `examples/${name}`),
  );
  expect(errors).toEqual([expect.stringMatching(/^docs\/made-up\.md:5: Property 'relux' does not exist/)]);
});

/** What a page's prose promises, beyond the comments in its code. */
const PROMISES: Record<string, (stdout: string) => void> = {
  "docs/training.md"(stdout) {
    const [trained, reloaded] = ["epoch 20: accuracy", "reloaded"].map((label) => stdout.match(`${label} (.+)`)?.[1]);
    expect(Number(trained)).toBeGreaterThan(0.95);
    expect(reloaded).toBe(trained);
  },
};

test.for(programsThatNeed("nothing"))("$title runs", async (program, { skip }) => {
  skip(program.code.includes('"native"') && engines.length === 1, "this machine has no native backend");
  const folder = emptyProject();
  await addFilesNamedIn(program.code, folder);
  await mockHubFor(program.code);
  const { stdout, untrue } = await runProgram(program, folder);
  // What a real model prints is checked in test/heavy/docs.test.ts.
  if (repositoryIn(program.code) === undefined) expect(untrue).toEqual([]);
  PROMISES[program.page.path]?.(stdout);
});

describe("the harness", () => {
  test("finds a claim that is false, or never reached", async () => {
    const [program] = madeUp(
      "console.log([1, 2, 3]); // [1, ..., 3]\nconsole.log(1.25); // 1.2",
      "if (Math.PI < 3) {\n  console.log(1); // 1\n}",
    );
    expect((await runProgram(program, emptyProject())).untrue).toEqual([
      "docs/made-up.md:3 prints 1.25, not 1.2",
      "docs/made-up.md:7 prints nothing, not 1",
    ]);
  });

  test("refuses a value that is stated but not printed", () => {
    expect(() => claimsIn(madeUp("const a = 1; // 2")[0])).toThrow(/made-up\.md:2: print "2" with console\.log/);
    expect(claimsIn(madeUp("const a = 1; // This is prose.")[0])).toEqual([]);
  });

  test("starts a new program at a block that declares a name again", () => {
    const programs = madeUp("const { a } = b;", "const c = a;", 'import { a } from "b";', "function d() {}");
    expect(programs.map(({ title }) => title)).toEqual(["docs/made-up.md:2", "docs/made-up.md:8"]);
  });
});

/** From ggml's own example, and from PyTorch. */
const OUTPUTS: Record<string, string> = {
  matmul: "60 55 50 110\n90 54 54 126\n42 29 28 64\n",
  // The line that its data lie on.
  fit: "a 1.50, b -0.25\n",
  conv1d:
    "shape 2 3 3\n-43.5 -121.5 -127.5 27.5 39.5 15.5 101 203 161 -243.5 -451.5 -367.5 67.5 69.5 15.5 381 593 401\n",
};

// ResNet needs its weights, so it has a heavy test. The language model has char-lm.test.ts.
test.each(FILES.filter((name) => !/^(resnet18|char-lm)/.test(name)))(
  "examples/%s prints the right result",
  async (name) => {
    const { stdout } = await promisify(execFile)(process.execPath, [join(ROOT, "examples", name)]);
    expect(stdout).toBe(OUTPUTS[name.replace(/(-compat)?\.mjs$/, "")]);
  },
);
