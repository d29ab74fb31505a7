// Long recordings, through a network whose right answer is known: each sample is the id of its frame's letter.
import { arange, concat, full, openDevice, type Tensor, where } from "ggml-ts";
import { loadSpeechModel, registerArchitecture } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { seamBetween } from "../../src/models/speech/ctc.js";
import { windowsOver } from "../../src/models/speech/ctc-recognizer.js";
import { edited, failure } from "./support.js";

const LETTERS = ["", "", "", "", " ", ..."ETAON'"];
const [RATE, EDGE, LAG] = [1000, 20, 2];

/** Like a real one, it is wrong at a window's edges, and in some windows it hears the letters a little later. */
function logits(samples: Tensor): Tensor {
  const [end, edge] = [samples.shape[0] - EDGE, full([EDGE], LETTERS.indexOf("'"))];
  const isLate = samples
    .slice(0, 0, 1)
    .sub(samples.slice(0, 0, 1).floor())
    .gt(0.1);
  const heard = where(isLate, samples.slice(0, EDGE - LAG, end - LAG), samples.slice(0, EDGE, end));
  return concat([edge, heard, edge], 0).unsqueeze(1).sub(arange(LETTERS.length)).square().neg();
}

const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());

function load(frameStep = 1) {
  const speech = async () => ({ frameLength: 1, frameStep, logits });
  registerArchitecture("reader", { speech });
  const folder = edited("../speech/models/base", {
    "config.json": { model_type: "reader" },
    "preprocessor_config.json": { sampling_rate: RATE, do_normalize: false },
  });
  return loadSpeechModel(device, folder);
}

let seed = 1;
function below(limit: number): number {
  seed = (seed * 48271) % 2147483647;
  return seed % limit;
}

/** Letters last a frame or more. Few have a blank between them, so that a careless cut would do harm. */
function speech(length: number, firstId: number) {
  const ids: number[] = Array(EDGE).fill(0);
  let text = "";
  while (ids.length < length - 3 * EDGE) {
    const id = firstId + below(10 - firstId);
    if (id === ids.at(-1) || below(3) === 0) ids.push(...Array(1 + below(6)).fill(0));
    ids.push(...Array(1 + below(4)).fill(id));
    text += LETTERS[id];
  }
  const samples = new Float32Array(length).map((_, i) => (ids[i] ?? 0) + below(200) / 1000);
  return { audio: { samples, sampleRate: RATE }, text: `'${text}'` };
}

test.each([
  ["with spaces", 4],
  ["without spaces", 5],
])("no letter is lost or doubled at a seam, in a text %s", async (_, firstId) => {
  const model = await load();
  for (const length of [999, 1000, 1001, 1834, 1835, 2500, 30_000]) {
    const { audio, text } = speech(length, firstId);
    expect(await model.transcribe(audio, { windowSeconds: 1 })).toBe(text);
    expect((await model.logits(audio, { windowSeconds: 1 })).shape).toEqual([length, LETTERS.length]);
  }
});

test("text and progress come after each window, with one plan for all, and calls can overlap", async () => {
  const model = await load();
  const [first, second] = [speech(9000, 4), speech(9000, 4)];
  const [pieces, times] = [[] as string[], [] as number[]];
  const { plans } = device.stats;
  const texts = await Promise.all([
    model.transcribe(first.audio, {
      windowSeconds: 2,
      onText: (piece) => pieces.push(piece),
      onProgress: ({ seconds, totalSeconds }) => times.push(seconds / totalSeconds),
    }),
    model.transcribe(second.audio, { windowSeconds: 2 }),
  ]);
  expect(texts).toEqual([first.text, second.text]);
  expect(pieces.join("")).toBe(first.text);
  expect([pieces.length, times.length, times[0], times.at(-1)]).toEqual([6, 7, 0, 1]);
  expect(times).toEqual(times.toSorted());
  expect(device.stats.plans).toBe(plans + 1);
});

test("aborting stops it before the next window, and the model still works", async () => {
  const model = await load();
  const { audio, text } = speech(5000, 4);
  const stopping = new AbortController();
  let pieces = 0;
  const onText = (): void => stopping.abort(++pieces);
  const aborted = model.transcribe(audio, { windowSeconds: 1, signal: stopping.signal, onText });
  await expect(aborted).rejects.toEqual(failure("ABORTED", /aborted/));
  expect(pieces).toBe(1);
  expect(await model.transcribe(audio)).toBe(text);
});

test("a network that misstates its frames is caught", async () => {
  const refusal = failure("SHAPE", /gave 500 frames, but its frameLength and frameStep mean 250/);
  await expect((await load(2)).transcribe(speech(500, 4).audio)).rejects.toEqual(refusal);
});

test.each([1, 5, 13, 49, 1499])("windows of up to %d frames cover any recording, in few lengths", (longest) => {
  const lengths = new Set<number>();
  for (let frames = longest + 1; frames < 5 * longest + 50; frames++) {
    const windows = [...windowsOver(frames, longest)];
    const context = Math.floor(longest / 24);
    const isSound = windows.every(({ start, end, handover }, i) => {
      lengths.add(end - start);
      const [before, after] = [windows[i - 1]?.handover, windows[i + 1]];
      const follows = before ? start + context <= before.start && before.end <= handover.start : start === 0;
      return follows && (after ? handover.end + context <= end : end === frames && handover.start === frames);
    });
    if (!isSound) expect.fail(`${frames} frames got ${JSON.stringify(windows)}`);
  }
  expect(lengths.size).toBeLessThanOrEqual(3);
  expect(Math.max(...lengths)).toBe(longest);
});

test.each([
  ["a word's end", "|-AA-B-", "|-AAB--", 0],
  ["a letter that is the same one in both", "A---L-L---", "A-L-L-----", 0],
  ["a letter", "A----B-", "A-----B", 0],
  ["the blank nearest the middle", "---A---", "----A--", 2],
  ["the middle, for want of better", "AAAA", "BBBB", 2],
])("a seam goes to %s", (_, earlier, later, seam) => {
  expect(seamBetween([...earlier], [...later], { blank: "-", delimiter: "|" })).toBe(seam);
});
