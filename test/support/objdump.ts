import { execFileSync, spawnSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

export interface Line {
  readonly address: number;
  readonly text: string;
}

/** The name of an installed objdump that knows this object format. */
export function findObjdump(machine: string, format: string): string {
  const found = [`${machine}-linux-gnu-objdump`, "objdump"].find((program) =>
    spawnSync(program, ["-i"], { encoding: "utf8" }).stdout?.includes(format),
  );
  if (found === undefined) throw new Error(`no objdump reads ${format}; run .ci/install-tools`);
  return found;
}

export function listing(objdump: string, code: Uint8Array, options: string[]): Line[] {
  const folder = mkdtempSync(join(tmpdir(), "ggml-ts-"));
  try {
    const path = join(folder, "code.bin");
    writeFileSync(path, code);
    const args = ["-D", "-z", "-b", "binary", "--no-show-raw-insn", ...options, path];
    const output = execFileSync(objdump, args, { encoding: "utf8", maxBuffer: 2 ** 28 });
    return [...output.matchAll(/^ *([0-9a-f]+):\t(.*)$/gm)].map(([, address, text]) => ({
      address: Number.parseInt(address, 16),
      text,
    }));
  } finally {
    rmSync(folder, { recursive: true });
  }
}
