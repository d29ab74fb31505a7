import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { opsApartFrom, RANDOM } from "../support/public-ops.js";
import { families, testAgainstPyTorch, WAYS } from "./pytorch-replay.js";

await describeEachDevice((device) => testAgainstPyTorch(device, WAYS.slice(0, 1)));

test("every op has a case", () => {
  const tested = families.flatMap(({ names }) => names.map((name) => name.split(" ")[0]));
  expect(opsApartFrom(RANDOM, tested)).toEqual([]);
});

test.each(families)("$family: every case has been recorded from PyTorch", ({ cases, names }) => {
  expect(Object.keys(cases).filter((name) => !names.includes(name))).toEqual([]);
});
