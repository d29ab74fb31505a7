import { spawnSync } from "node:child_process";
import { copyFileSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { type GgufType, openGguf, tensorsOf, writeGguf } from "ggml-ts/gguf";
import { describe, expect, test } from "vitest";
import { edit, parseValue } from "../../src/cli/edit.js";
import { BUILT, expectError, fixture, fixtureBytes, scratchFolder } from "../formats/support.js";
import { command } from "./support.js";

const SAMPLE = fixture("sample.gguf");

test("info --json is exact, and lists a tensor of an unknown type in its place", async () => {
  const bytes = fixtureBytes("sample.gguf");
  bytes[bytes.lastIndexOf("i32") + 23] = 99;
  const path = join(scratchFolder(), "new.gguf");
  writeFileSync(path, bytes);
  const { stdout } = await command(["info", path, "--json"]);
  expect(stdout).toMatch(/"u64": 18446744073709551614,\s+"i64": -9223372036854775807,/);
  const { metadata, tensors, ...rest } = JSON.parse(stdout);
  expect(rest).toEqual({ version: 3, alignment: 32 });
  expect(Object.entries(metadata)).toContainEqual(["__proto__", "\ufeffcafé 🦙"]);
  expect(metadata.nested).toEqual([[1, 2], ["x"]]);
  expect(tensors.slice(5)).toEqual([
    { name: "i32", type: "unknown(99)", shape: [2, 3] },
    { name: "i64", type: "i64", shape: [2, 3] },
    { name: "q8_0", type: "q8_0", shape: [2, 32] },
  ]);
  const [known, unknown] = await Promise.all(["f16", "i32"].map((name) => command(["dump", path, name])));
  expect(known.stdout).toBe("-2 -1 0\n1 2 3\n");
  expect([unknown.status, unknown.stdout]).toEqual([1, ""]);
  expect(unknown.stderr).toMatch(/^ggml-ts: .*"i32" has the type number 99.*\n$/);
});

test("info prints a table, in which long values are cut and control characters are text", async () => {
  const path = join(scratchFolder(), "m.gguf");
  await writeGguf(path, {
    metadata: { "k\x1b": "\x9b2J\n", eps: 1e-5, ids: Array.from({ length: 1000 }, (_, i) => i) },
    tensors: tensorsOf({ "w\x07": { data: new Float32Array(2048), shape: [64, 32], dtype: "q8_0" } }),
  });
  expect((await command(["info", path])).stdout.split("\n")).toEqual([
    "GGUF version 3, alignment 32: 3 keys, 1 tensor, 2,048 values, 2.2 kB of data",
    "",
    "key      type    value",
    'k\\u001b  string  "\\u009b2J\\n"',
    "eps      f32     0.00001",
    "ids      i32[]   [0, 1, 2, 3, 4, ...] (1,000 items)",
    "",
    "tensor   type  shape     size",
    "w\\u0007  q8_0  [64, 32]  2.2 kB",
    "",
  ]);
});

test("dump --json is exact across chunks, and ends quietly when its reader leaves", async () => {
  const path = join(scratchFolder(), "m.gguf");
  const long = Float32Array.from({ length: 150_000 }, (_, i) => i / 7);
  long.set([-0, Infinity, -Infinity]);
  const wide = BigInt64Array.of(2n ** 63n - 1n);
  await writeGguf(path, {
    tensors: tensorsOf({ long: { data: long, shape: [3, 50_000] }, wide: { data: wide, shape: [] } }),
  });
  const [floats, integers, cut] = await Promise.all([
    command(["dump", path, "long", "--json"]),
    command(["dump", path, "wide", "--json"]),
    command(["dump", path, "long"], (child) => child.stdout.once("data", () => child.stdout.destroy())),
  ]);
  const parsed: number[] = JSON.parse(floats.stdout);
  expect([parsed.length, parsed.findIndex((value, i) => !Object.is(value, long[i]))]).toEqual([long.length, -1]);
  expect(integers.stdout).toBe("[9223372036854775807]\n");
  expect([cut.status, cut.stderr]).toEqual([0, ""]);
});

test("split and merge give the file back, and print the writer's warnings", async () => {
  const folder = scratchFolder();
  const { stdout, stderr } = await command([
    "split",
    SAMPLE,
    join(folder, "m"),
    "--max-tensors",
    "3",
    "--max-size",
    "1M",
  ]);
  const paths = [1, 2, 3].map((i) => join(folder, `m-0000${i}-of-00003.gguf`));
  expect(stdout).toBe(`${paths.join("\n")}\n`);
  expect(stderr).toMatch(/^ggml-ts: warning: .*nested arrays: key "nested"\n$/);
  expect((await command(["merge", paths[1], join(folder, "whole.gguf")])).status).toBe(0);
  expect(readFileSync(join(folder, "whole.gguf"))).toEqual(fixtureBytes("sample.gguf"));
});

describe("edit", () => {
  test("applies flags and a file of edits in order, in place", async () => {
    const folder = scratchFolder();
    const path = join(folder, "m.gguf");
    copyFileSync(SAMPLE, path);
    writeFileSync(join(folder, "chat.jinja"), "\ufeff[1]\r\né\r\n", "utf16le");
    const lines = ["\ufeff# comment", "", "set-file chat = chat.jinja ", '--set\tname = " a=b\\n"', "REMOVE nested"];
    writeFileSync(join(folder, "edits.txt"), lines.join("\r\n"));
    const flags = [
      "--rename",
      "u8=byte",
      "--set",
      "byte=3",
      "--set",
      "__proto__=12",
      "--set",
      "n:U64=5",
      "--remove",
      "i8",
    ];
    const result = await command(["edit", path, path, ...flags, "--from", join(folder, "edits.txt")]);
    expect(result).toEqual({ status: 0, stdout: "", stderr: "" });

    const [before, after] = await Promise.all([openGguf(SAMPLE), openGguf(path)]);
    const kept = [...before.metadata.keys()].filter((key) => key !== "i8" && key !== "nested");
    expect([...after.metadata.keys()]).toEqual([
      ...kept.map((key) => (key === "u8" ? "byte" : key)),
      "n",
      "chat",
      "name",
    ]);
    expect(["byte", "__proto__", "n", "chat", "name"].map((key) => ({ ...after.metadata.entry(key) }))).toEqual([
      { type: "u8", value: 3 },
      { type: "string", value: "12" },
      { type: "u64", value: 5n },
      { type: "string", value: "[1]\né\n" },
      { type: "string", value: " a=b\n" },
    ]);
    expect(await after.read("q8_0")).toEqual(await before.read("q8_0"));
  });

  test.each<[string, GgufType | undefined, string, unknown]>([
    ["7", undefined, "u32", 7],
    ["1.0", undefined, "f32", 1],
    ["True", undefined, "bool", true],
    ['["a,b"]', undefined, "string[]", ["a,b"]],
    ["[INST]", undefined, "string", "[INST]"],
    ["-inf", "f64", "f64", -Infinity],
    ["[18446744073709551615, 1]", "u64[]", "u64[]", [2n ** 64n - 1n, 1n]],
    ["[]", "f32[]", "f32[]", []],
  ])("reads %s as %s", async (text, stated, type, value) => {
    const { metadata } = await openGguf(fixtureBytes("sample.gguf"));
    expect({ ...metadata.with({ key: parseValue(text, stated) }).entry("key") }).toEqual({ type, value });
  });

  test.each([
    ["set", "u8=256", "ARGUMENT", /--set u8=256: the type u8 cannot hold 256/],
    ["set", "f32=", "ARGUMENT", /f32 cannot hold ""/],
    ["set", "x:float=1", "ARGUMENT", /no known type/],
    ["set", "x", "ARGUMENT", /expected KEY=VALUE/],
    ["remove", "absent", "NOT_FOUND", /no key "absent"/],
    ["rename", "u8=i8", "ARGUMENT", /already has a key "i8"/],
    ["set-file", `x=${SAMPLE}`, "FORMAT", /not text in UTF-8/],
    ["from", fixture("absent.txt"), "NOT_FOUND", /absent.txt: no such file/],
  ] as const)("refuses --%s %s, and writes nothing", async (verb, text, code, message) => {
    const folder = scratchFolder();
    await expectError(
      edit(SAMPLE, join(folder, "out.gguf"), [{ verb, text }], new AbortController().signal),
      code,
      message,
    );
    expect(readdirSync(folder)).toEqual([]);
  });
});

describe.skipIf(process.platform === "win32")(
  "a file written over itself stays whole (needs ulimit and signals)",
  () => {
    function expectWhole(interrupt: (path: string) => void, leftovers: number): void {
      const folder = scratchFolder();
      const path = join(folder, "m.gguf");
      copyFileSync(fixture("codecs.gguf"), path);
      interrupt(path);
      expect(readFileSync(path).equals(fixtureBytes("codecs.gguf"))).toBe(true);
      expect(readdirSync(folder)).toHaveLength(1 + leftovers);
    }

    test("when there is no room", () =>
      expectWhole((path) => {
        const main = fileURLToPath(new URL("cli/main.js", BUILT));
        const node = [process.execPath, main, "edit", path, path, "--set", "a=1"];
        const { status, stderr } = spawnSync("sh", ["-c", 'ulimit -f 8 && exec "$@"', "sh", ...node], {
          encoding: "utf8",
        });
        expect([status, stderr]).toEqual([1, `ggml-ts: cannot write ${path}: file too large\n`]);
      }, 0));

    test("when the process is killed halfway", () =>
      expectWhole((path) => {
        const script = `import { openGguf, writeGguf } from ${JSON.stringify(BUILT)};
        const onProgress = ({ loaded, total }) => loaded > total / 2 && process.kill(process.pid, "SIGKILL");
        await writeGguf(process.argv[1], { tensors: await openGguf(process.argv[1]) }, { onProgress });`;
        expect(spawnSync(process.execPath, ["--input-type=module", "-e", script, path]).signal).toBe("SIGKILL");
      }, 1));
  },
);
