/**
 * Runs a target's real machine code under Bochs, an emulator that shares nothing with our encoder or interpreter. It is
 * a child process (test/oracles/bochs.py), which borrows each page of the WebAssembly memory that a kernel touches.
 *
 * A request is four u32: the kernel's number, its two parameters, and the length of its code, which follows the first
 * time. Each reply is a `REPLY` and a u32.
 */
import { execFileSync, spawn } from "node:child_process";
import { closeSync, mkdtempSync, openSync, readSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { PAGE, wasmMemory } from "../../src/backends/heap.js";
import type { Target } from "../../src/kernels/language/emitter.js";
import type { Emulator } from "./interpreter.js";
import { downloaded } from "./tools.js";

const REPLY = {
  /** With a page's address. The page is sent back. */
  read: 0,
  /** With a page's address, and then its new contents. */
  write: 1,
  /** With the kernel's status. */
  returned: 2,
  /** With the exception's vector, and then a u32 for the offset in the kernel of the next instruction. */
  faulted: 3,
};

interface Connection {
  readonly requests: number;
  readonly replies: number;
  kernels: number;
}

let connection: Connection | undefined;

/** A pipe's two descriptors. Unlike those that `spawn` makes, they block, as a kernel call must. */
function openPipe(): { reader: number; writer: number } {
  const folder = mkdtempSync(join(tmpdir(), "ggml-ts-bochs-"));
  const path = join(folder, "pipe");
  execFileSync("mkfifo", [path]);
  // Opening either end alone would wait for the other.
  const [both, reader, writer] = ["r+", "r", "w"].map((flags) => openSync(path, flags));
  closeSync(both);
  rmSync(folder, { recursive: true });
  return { reader, writer };
}

/** The child ends when this process does, since its requests then end. */
function connect(): Connection {
  const script = fileURLToPath(new URL("../oracles/bochs.py", import.meta.url));
  const python = downloaded("bochs/bin/python");
  const [requests, replies] = [openPipe(), openPipe()];
  spawn(python, [script], { stdio: ["ignore", "ignore", "inherit", requests.reader, replies.writer] }).unref();
  for (const end of [requests.reader, replies.writer]) closeSync(end);
  return { requests: requests.writer, replies: replies.reader, kernels: 0 };
}

function receive<View extends Uint8Array | Uint32Array>({ replies }: Connection, into: View): View {
  for (let done = 0; done < into.byteLength; ) {
    const count = readSync(replies, into, done, into.byteLength - done, null);
    if (count === 0) throw new Error("Bochs has exited");
    done += count;
  }
  return into;
}

/** Serves a call's memory until it ends, and gives its status. */
function serve(bochs: Connection, key: string, guardPages: ReadonlySet<number>): number {
  // Errors wait for the end of the call, which keeps the pipes in step.
  let stray: number | undefined;
  for (;;) {
    const [reply, value] = receive(bochs, new Uint32Array(2));
    if (reply === REPLY.faulted) {
      throw new Error(`${key} raised exception ${value} before byte ${receive(bochs, new Uint32Array(1))[0]}`);
    }
    if (reply === REPLY.returned) {
      if (stray !== undefined) throw new Error(`${key} touched the page at ${stray}, outside its memory`);
      return value;
    }
    const { buffer } = wasmMemory();
    const isStray = guardPages.has(value) || value >= buffer.byteLength;
    if (isStray) stray = value;
    const page = isStray ? new Uint8Array(PAGE) : new Uint8Array(buffer, value, PAGE);
    if (reply === REPLY.read) writeFileSync(bochs.requests, page);
    else receive(bochs, page);
  }
}

/** A kernel that so much as reads one of `guardPages` throws. */
export function bochsFor(target: Target, guardPages: ReadonlySet<number>): Emulator {
  const numbers = new Map<string, number>();
  return {
    target,
    load: (kernel) => (args, scratch) => {
      connection ??= connect();
      const code = numbers.has(kernel.key) ? new Uint8Array() : target.assemble((k) => kernel.emit(k));
      const number = numbers.get(kernel.key) ?? connection.kernels++;
      numbers.set(kernel.key, number);
      writeFileSync(connection.requests, Uint32Array.of(number, args, scratch, code.length));
      writeFileSync(connection.requests, code);
      return serve(connection, kernel.key, guardPages);
    },
  };
}
