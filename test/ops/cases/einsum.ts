import { einsum } from "ggml-ts";
import { type Case, recordedFor } from "../pytorch-fixture.js";

export const CASES: Record<string, Case> = Object.fromEntries(
  recordedFor("einsum").map(({ name }): [string, Case] => [
    name,
    (...operands) => einsum(name.slice("einsum ".length), ...operands),
  ]),
);
