import { rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { deflateSync } from "node:zlib";
import { openDevice, type Tensor } from "ggml-ts";
import { convertToGguf, openGguf, openSafetensors, quantizeGguf } from "ggml-ts/gguf";
import { formatSubtitles, loadSpeechModel, loadTokenizer, type TimedTranscribeOptions } from "ggml-ts/models";
import { afterAll, describe, expect, test } from "vitest";
import { wordsOf } from "../../src/models/speech/alignment.js";
import { LOG_FLOOR, logMel } from "../../src/models/speech/mel.js";
import { describeEachDevice } from "../support/each-device.js";
import { speechFixture } from "./speech-support.js";
import { edited, failure, largestDifference, temporaryFolder } from "./support.js";
import {
  expectCase,
  recognizerOf,
  UNGUARDED,
  type WhisperCase,
  whisperBackends,
  whisperJson,
  windowOf,
} from "./whisper-support.js";

const MODELS = ["multilingual", "english"];
const folderOf = (name: string): string => speechFixture(`whisper/${name}`);
const casesOf = (name: string): WhisperCase[] => whisperJson(`${name}/expected.json`).cases;

async function tensorIn<Data = Float32Array>(path: string, name: string): Promise<Data> {
  const file = await openSafetensors(speechFixture(`whisper/${path}`));
  return (await file.read(name).finally(() => file.close())).data as Data;
}

const samples = await tensorIn<Int16Array>("sound.safetensors", "samples");
const long = { samples, sampleRate: 16000 };
const short = { ...long, samples: samples.subarray(0, 12_345) };

await describeEachDevice(
  (device) => {
    test.each(MODELS)("the %s model gives transformers' features, encoding and logits", async (name) => {
      const expected = <Data = Float32Array>(key: string) => tensorIn<Data>(`${name}/expected.safetensors`, key);
      const model = await loadSpeechModel(device, folderOf(name), { type: "f32" });
      const { network, parts } = recognizerOf(model);
      const { seq2seq, settings } = parts;
      const window = await windowOf(model, short.samples);
      const { features, encoded } = await device
        .compile((inputs: Record<"samples" | "frames" | "peak", Tensor>) => {
          const { features } = logMel(settings.mel, inputs, inputs.peak);
          return { features, encoded: network.encode(features) };
        })
        .run({ ...window, frames: Int32Array.of(window.frames), peak: LOG_FLOOR });
      expect(largestDifference(features.data as Float32Array, await expected("features"))).toBeLessThan(1e-4);
      expect(largestDifference(encoded.data as Float32Array, await expected("encoded"))).toBeLessThan(1e-4);

      await seq2seq.encode(window, LOG_FLOOR, undefined);
      const [tokens, logits] = [[...(await expected<Int32Array>("tokens"))], await expected("logits")];
      const [all, width] = [tokens.length, logits.length / tokens.length];
      // Whole, in pieces, and after going back.
      for (const [past, end] of [
        [0, all],
        [0, 1],
        [1, 4],
        [4, 5],
        [5, 20],
        [20, all - 1],
        [all - 1, all],
        [7, 9],
      ]) {
        const actual = (await seq2seq.feed(tokens.slice(past, end), past, undefined)).filter((_, i) => i % 8 === 0);
        expect(largestDifference(actual, logits.subarray((end - 1) * width, end * width))).toBeLessThan(1e-4);
      }
      if (device.info.backend !== "reference") expect(await whisperBackends(model)).toEqual([device.info.backend]);
      if (name === "english") await expectCase(model, long, casesOf(name)[3]);
    });
  },
  ({ backend, threads }) => backend !== "wasm" || threads !== 1,
);

const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());
const load = (source: string) => loadSpeechModel(device, source, { type: "f32" });
const model = await load(folderOf("multilingual"));
const english = await load(folderOf("english"));
const editedModel = (edits: Parameters<typeof edited>[1]): string => edited("../speech/whisper/multilingual", edits);
const withGeneration = (keys: object) => load(editedModel({ "generation_config.json": keys }));
const [plain, , , timedWords, , , translated] = casesOf("multilingual");

describe.each(MODELS)("the %s model", (name) => {
  test.each(casesOf(name))("follows transformers for $length samples with $options", (expected) =>
    expectCase(name === "english" ? english : model, long, expected),
  );

  test("is the same from the GGUF file that convert writes", async () => {
    const path = join(temporaryFolder(), "whisper.gguf");
    await convertToGguf(folderOf(name), path, { type: "f32", onWarning: (message) => expect.fail(message) });
    await expectCase(await loadSpeechModel(device, path), long, casesOf(name)[5]);
  });
});

test("the end of a long recording is reflected, and its features follow the whole recording's peak", async () => {
  const { seq2seq, settings } = recognizerOf(model).parts;
  const peak = await seq2seq.peakOf(await windowOf(model, samples, 150), LOG_FLOOR, undefined);
  const window = await windowOf(model, samples, 270);
  const { data } = await device
    .compile(
      (inputs: Record<"samples" | "frames" | "peak", Tensor>) => logMel(settings.mel, inputs, inputs.peak).features,
    )
    .run({ ...window, frames: Int32Array.of(window.frames), peak });
  const features = data as Float32Array;
  const expected = await tensorIn("multilingual/expected.safetensors", "lastFeatures");
  expect(
    largestDifference(
      features.filter((_, i) => i % 100 < 30),
      expected,
    ),
  ).toBeLessThan(1e-4);
  expect(new Set(features.filter((_, i) => i % 100 >= 30))).toEqual(new Set([0]));
});

test("languages are ranked as by transformers", async () => {
  const expected: { language: string; probability: number }[] = whisperJson("multilingual/expected.json").languages;
  expect(await model.detectLanguage({ ...long, samples: samples.subarray(0, 16_000) })).toEqual(
    expected.map(({ language, probability }) => ({ language, probability: expect.closeTo(probability, 4) })),
  );
  expect([model.languages, english.languages]).toEqual([["de", "en", "zh"], ["en"]]);
  expect(await english.detectLanguage(long)).toEqual([{ language: "en", probability: 1 }]);
});

test("tokens are grouped into transformers' words, and no character is split", async () => {
  const tokenizer = await loadTokenizer(folderOf("multilingual"));
  for (const [language, ids, words, indices] of whisperJson("multilingual/expected.json").words) {
    const tokens = ids.map((id: number, i: number) => ({ id, start: i, end: i + 1 }));
    expect(wordsOf(tokens, tokenizer, language)).toEqual(
      words.map((word: string, i: number) => ({ text: word.trim(), start: indices[i][0], end: indices[i].at(-1) + 1 })),
    );
  }
});

describe("the guards", () => {
  const LENIENT = { compressionRatioThreshold: Infinity, logProbThreshold: -Infinity, noSpeechThreshold: 1 };
  const timed = (options: Partial<TimedTranscribeOptions>, which = model) =>
    which.transcribe(short, { timestamps: "segment", temperature: [0, 0.7], ...LENIENT, ...options });
  const decodingOf = async (...args: Parameters<typeof timed>) => (await timed(...args)).segments[0].decoding;
  const greedy = async () => (await decodingOf({})) as NonNullable<Awaited<ReturnType<typeof decodingOf>>>;

  test("a window is tried again just past either threshold", async () => {
    const { temperature, meanLogProb, compressionRatio } = await greedy();
    expect(temperature).toBe(0);
    for (const [options, expected] of [
      [{ logProbThreshold: meanLogProb - 0.01 }, 0],
      [{ logProbThreshold: meanLogProb + 0.01 }, 0.7],
      [{ compressionRatioThreshold: compressionRatio + 0.01 }, 0],
      [{ compressionRatioThreshold: compressionRatio - 0.01 }, 0.7],
    ] as const) {
      expect((await decodingOf(options))?.temperature).toBe(expected);
    }
  });

  test("the measures are transformers' and zlib's", async () => {
    const { meanLogProb, noSpeechProbability, text } = whisperJson("multilingual/expected.json").measures;
    const decoding = await greedy();
    expect(decoding.meanLogProb).toBeCloseTo(meanLogProb, 4);
    expect(Math.log(decoding.noSpeechProbability)).toBeCloseTo(Math.log(noSpeechProbability), 3);
    expect(decoding.compressionRatio).toBe(text.length / deflateSync(text).length);
  });

  test("a window is skipped only if it is both unlikely and probably without speech", async () => {
    const { meanLogProb, noSpeechProbability } = await greedy();
    const [unlikely, silent] = [
      { logProbThreshold: meanLogProb + 0.01 },
      { noSpeechThreshold: noSpeechProbability / 2 },
    ];
    expect(await timed({ ...unlikely, ...silent })).toMatchObject({ text: "", language: undefined, segments: [] });
    for (const options of [unlikely, silent]) expect((await timed(options)).text).not.toBe("");
  });

  test("dither is skipped if it is probably without speech, however likely its text", async () => {
    const textOf = (level: number, noSpeechThreshold: number) => {
      const samples = Int16Array.from({ length: 4000 }, (_, i) => level * ((i % 3) - 1));
      return model.transcribe({ ...long, samples }, { ...LENIENT, noSpeechThreshold });
    };
    expect(await textOf(3, 0)).toBe("");
    expect(await textOf(5, 0)).not.toBe("");
    expect(await textOf(3, 0.99)).not.toBe("");
  });

  test("digital silence and an empty recording have no text", async () => {
    for (const length of [0, 1, 40_000])
      expect(await model.transcribe({ ...long, samples: new Int16Array(length) })).toBe("");
  });

  test("sampling repeats, unless the seed changes", async () => {
    const [first, again, other] = await Promise.all(
      [{}, { seed: 0 }, { seed: 1 }].map((seed) => timed({ temperature: 1, ...seed })),
    );
    expect(again).toEqual(first);
    expect(other.text).not.toBe(first.text);
  });

  test("the model's own thresholds apply", async () => {
    for (const [keys, option] of [
      [{ logprob_threshold: 0 }, "logProbThreshold"],
      [{ compression_ratio_threshold: 0 }, "compressionRatioThreshold"],
    ] as const) {
      expect((await decodingOf({ [option]: null }, await withGeneration(keys)))?.temperature).toBe(0.7);
    }
  });
});

describe("calls", () => {
  test("text, segments and progress arrive as they come", async () => {
    const [pieces, segments, seconds]: [string[], unknown[], number[]] = [[], [], []];
    const transcript = await model.transcribe(long, {
      ...UNGUARDED,
      timestamps: "segment",
      onText: (piece) => pieces.push(piece),
      onSegment: (segment) => segments.push(segment),
      onProgress: (progress) => seconds.push(progress.seconds),
    });
    expect([pieces.join(""), segments]).toEqual([transcript.text, transcript.segments]);
    expect(seconds.length).toBeGreaterThan(3);
    expect(seconds).toEqual([0, ...seconds.slice(1, -1).sort((a, b) => a - b), transcript.duration]);
  });

  test("concurrent calls each get their own result, with no more memory, while others are aborted", async () => {
    const { variableBytes } = device.stats;
    const controller = new AbortController();
    const aborted = [0, 1].map(() =>
      model.transcribe(long, { signal: controller.signal }).catch((error) => error.code),
    );
    const others = casesOf("multilingual")
      .slice(0, 4)
      .map((each) => expectCase(model, long, each));
    await model.detectLanguage(short).then(() => controller.abort());
    expect(device.stats.variableBytes).toBe(variableBytes);
    await Promise.all(others);
    expect(await Promise.all(aborted)).toEqual(["ABORTED", "ABORTED"]);
  });

  test("disposal frees everything, and ends a call that is under way", async () => {
    const { variableBytes } = device.stats;
    const own = await load(folderOf("english"));
    const onProgress = ({ seconds }: { seconds: number }) => seconds > 0 && own.dispose();
    await expect(own.transcribe(long, { ...UNGUARDED, onProgress })).rejects.toMatchObject({ code: "DISPOSED" });
    await own.dispose();
    expect(device.stats.variableBytes).toBe(variableBytes);
  });

  test("control tokens in a prompt are text, and only its end counts", async () => {
    const tail = "<|endoftext|> <|0.00|> a b c";
    const texts = ["x", "y ".repeat(1e6)].map((start) =>
      english.transcribe(short, { ...UNGUARDED, prompt: start + tail }),
    );
    expect(await texts[0]).toBe(await texts[1]);
  });

  test.each([
    [{ language: "fr" }, "ARGUMENT", /language must be one that this model knows \(de, en, zh\)/],
    [{ task: "summarise" }, "ARGUMENT", /task must be one of transcribe, translate/],
    [{ timestamps: true }, "ARGUMENT", /timestamps must be one of segment, word/],
    [{ onSegment: () => {} }, "ARGUMENT", /onSegment needs the option timestamps/],
    [{ temperature: [] }, "ARGUMENT", /temperature must be a number, or a list/],
    [{ temperature: [0, -1] }, "ARGUMENT", /temperature must be a finite number of at least 0/],
    [{ prompt: 5 }, "ARGUMENT", /prompt must be a string/],
    [{ noSpeechThreshold: 2 }, "ARGUMENT", /noSpeechThreshold/],
    [{ windowSeconds: 10 }, "UNSUPPORTED", /windowSeconds is for CTC models/],
  ])("the options %j are refused", async (options, code, message) => {
    await expect(model.transcribe(short, options as never)).rejects.toEqual(failure(code, message));
  });

  test("what a model cannot do is refused", async () => {
    await expect(english.transcribe(short, { task: "translate" })).rejects.toEqual(
      failure("UNSUPPORTED", /English-only/),
    );
    await expect(english.transcribe(short, { language: "de" })).rejects.toEqual(failure("ARGUMENT", /\(en\)/));
    await expect(model.logits(short)).rejects.toEqual(failure("UNSUPPORTED", /logits is for CTC models/));
    const huge = { ...long, samples: new Float32Array(999).fill(1e30) };
    await expect(model.transcribe(huge)).rejects.toEqual(failure("NOT_FINITE", /scale its samples/));
  });
});

describe("the files", () => {
  const { lang_to_id: languages, task_to_id: tasks } = whisperJson("multilingual/generation_config.json");

  test.each([
    { language: "German", task: "translate" },
    { language: "<|de|>", task: "translate" },
    {
      forced_decoder_ids: [
        [1, languages["<|de|>"]],
        [2, tasks.translate],
      ],
    },
  ])("can fix the language and the task, as %j", async (keys) => {
    await expectCase(await withGeneration(keys), long, { ...translated, options: {} });
  });

  test("can leave the control tokens to the tokenizer", async () => {
    const keys = ["lang_to_id", "task_to_id", "no_timestamps_token_id", "prev_sot_token_id", "decoder_start_token_id"];
    await expectCase(await withGeneration(Object.fromEntries(keys.map((key) => [key, null]))), long, timedWords);
  });

  test("can lack generation_config.json", async () => {
    const folder = editedModel({ "config.json": whisperJson("multilingual/generation_config.json") });
    rmSync(join(folder, "generation_config.json"));
    await expectCase(await load(folder), long, plain);
  });

  test("beam search, and heads that the decoder lacks, are refused only where they matter", async () => {
    const own = await withGeneration({ num_beams: 5, alignment_heads: [[10, 12]] });
    await expect(own.transcribe(short)).rejects.toEqual(failure("UNSUPPORTED", /"num_beams"/));
    await expect(expectCase(own, long, timedWords)).rejects.toEqual(failure("FORMAT", /"alignment_heads"/));
    await expectCase(own, long, plain);
  });

  const extractor = (keys: object) => ({
    feature_extractor: { ...whisperJson("multilingual/processor_config.json").feature_extractor, ...keys },
  });
  test.each([
    ["config.json", { activation_function: "relu" }, "UNSUPPORTED", /"activation_function"/],
    ["config.json", { median_filter_width: 4 }, "FORMAT", /median_filter_width must be odd/],
    ["config.json", { tie_word_embeddings: false }, "NOT_FOUND", /proj_out/],
    ["processor_config.json", extractor({ dither: 1 }), "UNSUPPORTED", /"dither"/],
    ["processor_config.json", extractor({ feature_size: 128 }), "FORMAT", /80 mel bins/],
    ["processor_config.json", extractor({ chunk_length: 30 }), "FORMAT", /chunk_length/],
    ["generation_config.json", { forced_decoder_ids: [[1, 7]] }, "UNSUPPORTED", /token 7 in "forced_decoder_ids"/],
    ["generation_config.json", { language: "french" }, "FORMAT", /"fr" has no token/],
    ["generation_config.json", { no_timestamps_token_id: 9999 }, "FORMAT", /no_timestamps_token_id is 9999/],
  ])("%s with %j is refused, and leaves nothing on the device", async (file, edit, code, message) => {
    const { variableBytes } = device.stats;
    await expect(load(editedModel({ [file]: edit }))).rejects.toEqual(failure(code, message));
    expect(device.stats.variableBytes).toBe(variableBytes);
  });

  test("a quantised file keeps its convolutions and positions exact, and runs natively", async () => {
    const [whole, quantised] = ["f16.gguf", "q8_0.gguf"].map((name) => join(temporaryFolder(), name));
    await convertToGguf(folderOf("multilingual"), whole);
    await quantizeGguf(whole, quantised, "q8_0", { onWarning: (message) => expect.fail(message) });
    const file = await openGguf(quantised);
    const types = Object.fromEntries(file.tensors.map(({ name, dtype }) => [name, dtype]));
    await file.close();
    expect(types).toMatchObject({
      "enc.conv2.weight": "f32",
      "dec.position_embd.weight": "f32",
      "token_embd.weight": "q8_0",
      "dec.blk.1.cross_attn_k.weight": "q8_0",
    });
    const own = await loadSpeechModel(device, quantised);
    expect((await own.detectLanguage(long))[0].language).toBe((await model.detectLanguage(long))[0].language);
    expect(await whisperBackends(own)).toEqual([device.info.backend]);
  });

  test("whisper.cpp's own format is named", async () => {
    const path = join(temporaryFolder(), "ggml-base.bin");
    writeFileSync(path, Int32Array.of(0x67676d6c, 51_865, 1500, 512, 8, 6, 448, 512, 8, 6, 80, 1));
    await expect(load(path)).rejects.toEqual(failure("FORMAT", /whisper.cpp's own format.*hf:openai\/whisper-base/));
  });
});

describe("subtitles", () => {
  const cues = [
    { text: "Hello.", start: 0, end: 59.9996 },
    { text: " \n", start: 60, end: 61 },
    { text: "<i>a</i> &amp; b < c\r\n\r\n2\n00:00 --> {\\an8}\x1b\\N", start: 360_001.5, end: 360_001.5 },
  ];

  test("in WebVTT, markup is escaped", () => {
    expect(formatSubtitles(cues, "vtt")).toBe(
      "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nHello.\n\n100:00:01.500 --> 100:00:01.501\n" +
        "&lt;i&gt;a&lt;/i&gt; &amp;amp; b &lt; c 2 00:00 --&gt; {\\an8} \\N\n\n",
    );
  });

  test("in SubRip, markup is broken up invisibly", () => {
    expect(formatSubtitles(cues, "srt").replaceAll("\u2060", "|")).toBe(
      "1\n00:00:00,000 --> 00:01:00,000\nHello.\n\n2\n100:00:01,500 --> 100:00:01,501\n" +
        "<|i>a<|/i> &|amp; b <| c 2 00:00 --|> {|\\an8} \\|N\n\n",
    );
  });

  test.each([
    [{ segments: [] }, "srt", /an array, such as a transcript's segments/],
    [[], "ass", /srt, vtt/],
    [[{ text: "a", start: 2, end: 1 }], "srt", /a cue's end/],
    [[null], "vtt", /\{ text, start, end \}/],
  ])("%j as %s is refused", (given, format, message) => {
    expect(() => formatSubtitles(given as never, format as never)).toThrow(message);
  });
});
