import { spawnSync } from "node:child_process";
import { existsSync } from "node:fs";
import { fileURLToPath } from "node:url";

/** Runs a program in ./programs, and gives the numbers that it prints, one a line. */
export function figuresFrom(program: string, ...args: (string | number)[]): number[] {
  const stem = fileURLToPath(new URL(`programs/${program}`, import.meta.url));
  const script = existsSync(`${stem}.ts`) ? ["--import", "tsx", `${stem}.ts`] : [`${stem}.mjs`];
  const { status, stdout, stderr } = spawnSync(process.execPath, [...script, ...args.map(String)], {
    cwd: fileURLToPath(new URL(".", import.meta.url)),
    encoding: "utf8",
  });
  const figures = stdout.trim().split("\n").map(Number.parseFloat);
  if (status !== 0 || figures.some(Number.isNaN)) throw new Error(`${program} gave no figure: ${stderr}`);
  return figures;
}
