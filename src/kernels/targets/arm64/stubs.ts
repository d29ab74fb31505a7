import { assemble } from "./assembler.js";

/**
 * `(arguments, scratch, entry)`: jumps to the kernel at `entry`, so that one foreign function can call them all.
 * Another thread may have loaded that kernel, so this one first drops any instructions that it has already fetched.
 */
export function trampoline(): Uint8Array {
  return assemble((a) => {
    a.emit("isb");
    a.emit("br", 2);
  });
}
