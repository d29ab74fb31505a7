import { createHash } from "node:crypto";

export interface Hash {
  update(data: Uint8Array | string): unknown;
  digest(encoding: "hex"): string;
}

/** Web Crypto would serve, but it cannot hash a stream. */
export function startHash(algorithm: "sha1" | "sha256"): Hash {
  return createHash(algorithm);
}
