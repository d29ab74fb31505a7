// Real tokenizers, from their folders and from the GGUF made of them, against transformers and llama.cpp.
import { execFileSync, spawnSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import fc from "fast-check";
import { loadTokenizer } from "ggml-ts/models";
import { beforeAll, beforeEach, describe, expect, test } from "vitest";
import { edited, temporaryFolder } from "../models/support.js";
import { convertedTokenizer, pair, places } from "../models/tokenizer-support.js";
import { needsLlamaCpp } from "../support/skips.js";
import { llamaCppPath, pythonPath } from "../support/tools.js";

const python = pythonPath();
const ORACLE = fileURLToPath(new URL("../oracles/tokenizer_files.py", import.meta.url));

const FRAGMENTS = [
  ...[" ", " ", " ", "  ", "\t", "\n", "\r\n", "\u00a0", "\u0085", "\u2028", "\u3000", "\ufeff", "\u200d", "\u0001"],
  ..."the Hello WORLD 's 'LL 1 23 3.14 . ?! ( < ## ▁ é e\u0301 \u0301 ß ſ İ ǅ ΟΔΟΣ Σ Привет 𐐀 𝐀 🦙 ❤\ufe0f".split(" "),
  ..."ｶﾞ ｷ ﾊﾟ ｰ ｺﾝﾋﾟｭｰﾀ がぎ 中文 한국어 हिन्दी น้ำ عربي ① ﬁ ² ½ ７ … ™ [MASK] [SEP] <mask> </s> <|endoftext|> <|im_end|>".split(
    " ",
  ),
];
const TEXTS = fc
  .sample(fc.array(fc.constantFrom(...FRAGMENTS), { maxLength: 10 }), { seed: 7, numRuns: 2000, unbiased: true })
  .map((parts) => parts.join(""));

describe("as transformers does", () => {
  const names = [
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "dslim/bert-base-NER",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "openai/whisper-tiny",
    "google/flan-t5-small",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
  ];
  let oracle: Record<string, { ids: number[][]; places: string[]; pairs: string[] }>;
  beforeAll(() => {
    // AutoTokenizer drops SmolLM2's step for digits, which its tokenizer.json and llama.cpp have.
    const args = names.map((name) => `${name.includes("SmolLM2") ? "TokenizersBackend" : "AutoTokenizer"}:${name}`);
    const options = { input: JSON.stringify(TEXTS), stdio: "pipe", maxBuffer: 2 ** 28 } as const;
    oracle = JSON.parse(String(execFileSync(python, [ORACLE, ...args], options)));
  });

  test.each(names)("%s", async (name) => {
    const expected = oracle[name];
    const source = `hf:${name}`;
    const tokenizers = { folder: await loadTokenizer(source), gguf: (await convertedTokenizer(source)).tokenizer };
    for (const [from, tokenizer] of Object.entries(tokenizers)) {
      const expectSame = (
        what: keyof typeof expected,
        compute: (text: string, i: number) => unknown,
        keeps = (_: string) => true,
      ): void => {
        const results = TEXTS.map((text, i) => ({ text, ours: `${compute(text, i)}`, theirs: `${expected[what][i]}` }));
        const wrong = results.filter(({ text, ours, theirs }) => ours !== theirs && keeps(text));
        expect.soft(wrong.slice(0, 4), `${what} from the ${from}: ${wrong.length}`).toEqual([]);
      };
      expectSame("ids", (text) => tokenizer.encode(text));
      if (!/bert|e5|MiniLM|mpnet/.test(name)) continue;
      // Where a charsmap removes a character, the Rust library misplaces its neighbours. GGUF has no `lstrip`.
      const isComparable = (text: string): boolean =>
        !/xlm|multilingual/.test(name) || !(text.includes("\u0001") || (from === "gguf" && text.includes("<mask>")));
      expectSame("places", (text) => places(tokenizer, text), isComparable);
      expectSame("pairs", (text, i) => pair(tokenizer, text, TEXTS.at(i - 1) as string, 8 + (i % 13)));
    }
  });
});

describe("converted, in llama-tokenize", () => {
  beforeEach(needsLlamaCpp);
  function tokenize(bytes: Uint8Array, input: string): { stdout: string; stderr: string } {
    const path = join(temporaryFolder(), "vocabulary.gguf");
    writeFileSync(path, bytes);
    const args = ["-m", path, "--stdin", "--ids", "--no-escape"];
    return spawnSync(llamaCppPath("llama-tokenize"), args, { input, encoding: "utf8", maxBuffer: 2 ** 26 });
  }

  test.each([
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
  ])("%s gives the folder's ids", async (name) => {
    const text = "The café's  12 cats, ΟΔΟΣ, Привет!\n中文 ｺﾝ";
    const { stdout } = tokenize((await convertedTokenizer(`hf:${name}`)).bytes, text);
    expect((await loadTokenizer(`hf:${name}`)).encode(text)).toEqual(JSON.parse(stdout));
  });

  test.each([
    ["<|file_sep|>", "<|fim_pad|>", "<|repo_name|>", "<|fim_middle|>", "<end_of_turn>", "</s>", "<|end|>", "<think>"],
    ["<|end|>", "<|call|>", "<|return|>", "<|start|>"],
  ])("a vocabulary with %s and others has the same end tokens", async (...spellings) => {
    const folder = edited("llama-tied", { "tokenizer_config.json": { additional_special_tokens: spellings } });
    const { tokenizer, bytes } = await convertedTokenizer(folder);
    const logged = tokenize(bytes, "a").stderr.matchAll(/EOG token += (\d+)/g);
    const expected = new Set(Array.from(logged, ([, id]) => Number(id)));
    for (const { endTokens } of [tokenizer, await loadTokenizer(folder)]) expect(new Set(endTokens)).toEqual(expected);
  });
});
