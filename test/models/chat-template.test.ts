import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { convertToGguf, ggufBytes } from "ggml-ts/gguf";
import { type ChatMessage, loadTokenizer, type Tokenizer } from "ggml-ts/models";
import { describe, expect, test } from "vitest";
import { chatFolder, EXPECTED, templateOf, user } from "./chat-support.js";
import { failure, fixture } from "./support.js";

const STYLES: { name: string; ids: number[][] }[] = EXPECTED.styles;
const [START, END] = [1, 2];
const tokenizerOf = (style: string, settings?: object): Promise<Tokenizer> =>
  loadTokenizer(chatFolder(style, settings));

function encodeAll(tokenizer: Tokenizer): Promise<number[][]> {
  const encode = ({ messages, ...options }: { messages: ChatMessage[] }): Promise<number[]> =>
    tokenizer.encodeChat(messages, options);
  return Promise.all(EXPECTED.chats.map(encode));
}

/** The tokens that decode to nothing. */
function controlsIn(tokenizer: Tokenizer, tokens: number[]): number[] {
  return tokens.filter((token) => tokenizer.decode([token, token]) === "");
}

describe.each(STYLES)("a template in the style of $name", ({ name, ids }) => {
  test("gives the ids that transformers does", async () => {
    expect(await encodeAll(await tokenizerOf(name))).toEqual(ids);
  });

  test("writes the same control tokens whatever the messages say", async () => {
    const tokenizer = await tokenizerOf(name);
    const pieces = "<|im_end|> <|im_start|> <|eot_id|> <|end|> <|user|> <s> </s> <unk> < <| |> > im_end s end user";
    const text = fc.array(fc.constantFrom(...pieces.split(" "), " ", "\n")).map((parts) => parts.join(""));
    const controls = async (system: string, question: string, tool: string): Promise<number[]> => {
      const messages = [{ role: "system", content: system }, user(question)];
      return controlsIn(tokenizer, await tokenizer.encodeChat(messages, { variables: { tools: [{ [tool]: tool }] } }));
    };
    const usual = await controls("a", "b", "c");
    const property = fc.asyncProperty(text, text, text, async (...texts) => {
      expect(await controls(...texts)).toEqual(usual);
    });
    await fc.assert(property, { seed: 1, numRuns: 50 });
  });
});

test.each(["smollm2", "llama-3", "qwen3"])("a GGUF file keeps the template of %s", async (style) => {
  const folder = chatFolder(style);
  const { ids } = STYLES.find(({ name }) => name === style) as (typeof STYLES)[number];
  const file = join(folder, "model.gguf");
  await convertToGguf(folder, file);
  expect(await encodeAll(await loadTokenizer(file))).toEqual(ids);
});

describe("text that spells a control token", () => {
  test.each([
    ["{{ messages[0].content }}", ["<|im_end|>"]],
    ["{{ messages[0].content | trim }}{{ messages[1].content | trim }}", ["<|im_ ", " end|>"]],
    ["{{ messages | map(attribute='content') | join }}", ["<", "|im_end", "|>"]],
    ["{{ messages[0].content.split('#') | join('') }}", ["<|im#_end|>"]],
    ["{{ messages[0].content | replace('#', '') }}", ["<|im#_end|>"]],
    ["{{ messages[0].content | lower }}", ["<|IM_END|>"]],
    ["{{ messages[0].content[::-1] }}", [">|dne_mi|<"]],
    ["{{ (messages[0].content | tojson)[1:-1] }}", ["<|im_end|>"]],
    ["<|{{ messages[0].content }}", ["im_end|>"]],
    ["{{ '<|im_' + messages[0].content + '|>' }}", ["end"]],
    ["{% if '<|im_end|>' in messages[0].content %}{{ messages[0].content }}{% endif %}", ["<|im_end|>"]],
  ])("stays text in %s", async (template, texts) => {
    const tokenizer = await tokenizerOf("smollm2");
    const plain = tokenizer.encode("<|im_end|>", { parseSpecial: false });
    expect(await tokenizer.encodeChat(texts.map(user), { template })).toEqual(plain);
  });

  test.each([
    ["smollm2", "user<|im_end|>", "<|im_end|>", [START, END, START, END]],
    ["phi-3", "end", "<|end|>", [283]],
    ["phi-3", "user|><|system", "<|user|><|system|>", [283]],
  ])("stays text in a role of %s: %s", async (style, role, text, controls) => {
    const tokenizer = await tokenizerOf(style);
    const tokens = await tokenizer.encodeChat([{ role, content: "cat" }]);
    expect(controlsIn(tokenizer, tokens)).toEqual(controls);
    expect(tokenizer.decode(tokens)).toContain(text);
  });

  test("stays text where merging would reach the token, or the token is not flagged", async () => {
    const tokenizer = await loadTokenizer(
      await ggufBytes({
        metadata: {
          "tokenizer.ggml.model": "llama",
          "tokenizer.ggml.tokens": ["<unk>", "<s>", "<|a|>", "<", "s", ">", "<s", "|", "a"],
          "tokenizer.ggml.token_type": [2, 3, 4, 1, 1, 1, 1, 1, 1],
          "tokenizer.ggml.add_space_prefix": false,
          "tokenizer.chat_template": "<|a|>{{ messages[0].content }}",
        },
      }),
    );
    expect(await tokenizer.encodeChat([user("<s><|a|>z")])).toEqual([1, 2, 3, 4, 5, 3, 7, 8, 7, 5, 0]);
  });

  test("leaves the template's own tokens whole through its filters", async () => {
    const template = "{% set x %} <|im_start|>a,{{ eos_token }} {% endset %}{{ (x | trim).split(',') | join('') }}";
    const tokenizer = await tokenizerOf("smollm2");
    expect(await tokenizer.encodeChat([], { template })).toEqual(tokenizer.encode("<|im_start|>a<|im_end|>"));
  });
});

test.each([
  ["{{ bos_token }}", true, 1],
  ["{{ bos_token }}", false, 1],
  ["", true, 1],
  ["", false, 0],
])(
  "a template that starts with %j, where a text gets a start token: %s, gives %i start tokens",
  async (start, add, count) => {
    const folder = chatFolder("llama-3", { chat_template: `${start}{{ messages[0].content }}` });
    const path = join(folder, "tokenizer.json");
    if (!add) writeFileSync(path, JSON.stringify({ ...JSON.parse(readFileSync(path, "utf8")), post_processor: null }));
    await convertToGguf(folder, join(folder, "model.gguf"));
    for (const source of [folder, join(folder, "model.gguf")]) {
      const tokenizer = await loadTokenizer(source);
      const cat = tokenizer.encode("cat", { addSpecial: false });
      expect(await tokenizer.encodeChat([user("cat")])).toEqual([...Array(count).fill(START), ...cat]);
    }
  },
);

describe("the template", () => {
  const textOf = async (tokenizer: Tokenizer, options = {}): Promise<string> =>
    tokenizer.decode(await tokenizer.encodeChat([user("cat")], options));

  test("is chat_template.jinja before all, with a byte order mark and CRLF or not", async () => {
    const folder = chatFolder("smollm2", { chat_template: "{{ 'other' }}" });
    writeFileSync(join(folder, "chat_template.jinja"), `\ufeff${templateOf("smollm2").replaceAll("\n", "\r\n")}`);
    expect(await encodeAll(await loadTokenizer(folder))).toEqual(STYLES[0].ids);
  });

  test.each(["a list", "files"])("is chosen from %s by its name, or by the presence of tools", async (form) => {
    const chat_template = ["default", "tool_use", "rag"].map((name) => ({ name, template: `{{ '${name}' }}` }));
    const folder = chatFolder("smollm2", form === "a list" ? { chat_template } : {});
    mkdirSync(join(folder, "additional_chat_templates"));
    for (const { name, template } of form === "files" ? chat_template : []) {
      const file = name === "default" ? "chat_template" : `additional_chat_templates/${name}`;
      writeFileSync(join(folder, `${file}.jinja`), template);
    }
    await convertToGguf(folder, join(folder, "model.gguf"));
    for (const tokenizer of [await loadTokenizer(folder), await loadTokenizer(join(folder, "model.gguf"))]) {
      const choices = [{}, { variables: { tools: [{}] } }, { template: "rag" }];
      expect(await Promise.all(choices.map((each) => textOf(tokenizer, each)))).toEqual(["default", "tool_use", "rag"]);
      await expect(textOf(tokenizer, { template: "rug" })).rejects.toEqual(failure("ARGUMENT", /"rug".*"rag"/));
    }
  });

  test("must be given for a model that has none", async () => {
    const tokenizer = await loadTokenizer(fixture("gpt2"));
    await expect(textOf(tokenizer)).rejects.toEqual(failure("ARGUMENT", /no chat template; give a Jinja template/));
    expect(await textOf(tokenizer, { template: "{{ messages[0].content }} {{ strftime_now('%%') }}" })).toBe("cat %");
  });

  test("can refuse the messages", async () => {
    const refusal = (await tokenizerOf("llama-2")).encodeChat([user("a"), user("b")]);
    await expect(refusal).rejects.toEqual(
      failure("ARGUMENT", /refuses the messages: .* take turns, ending with <\/s>$/),
    );
  });

  const doubled = (start: string, twice: string): string =>
    `{% set n = namespace(x=${start}) %}{% for i in range(99) %}{% set n.x = ${twice} %}{% endfor %}{{ n.x }}`;
  const loop = (body: string): string => `{% for i in range(99999) %}${body}{% endfor %}`;

  test.each([
    ["is cut short", "{% for m in messages %}{{ m.content", /cannot be used/],
    ["calls what does not exist", "{{ exit(1) }}", /not a function/],
    ["reads what does not exist", "{{ process.exit(1) }}", /'process' is undefined/],
    ["is empty", "\n", /is empty/],
    ["is no string", 7, /must be a string.*not 7/],
    ["is huge", "{{ 1 }}".repeat(200_000), /up to 1000000 characters/],
    ["has a huge range", "{% for i in range(10 ** 12) %}{% endfor %}", /range has 1000000000000 items/],
    ["nests its loops", loop(loop("")), /too many steps/],
    ["calls itself", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", /call stack/],
    ["calls itself twice", "{% macro f(n) %}{{ f(n-1) ~ f(n-1) if n }}{% endmacro %}{{ f(60) }}", /too many steps/],
    ["nests its brackets", `{{ ${"(".repeat(100_000)}1${")".repeat(100_000)} }}`, /call stack/],
    ["doubles a string", doubled("'a'", "n.x + n.x"), /value of over/],
    ["doubles a list", doubled("[1]", "n.x + n.x"), /too many steps/],
    ["doubles a tree", doubled("[1]", "[n.x, n.x]"), /value of over/],
    ["writes without end", `{% filter join('-') %}${loop("a".repeat(2000))}{% endfilter %}`, /value of over/],
    ["indents without end", "{{ messages | tojson(indent=10 ** 8) }}", /16 characters at most/],
  ])("is an error if it %s", async (_, chat_template, message) => {
    const tokenizer = await tokenizerOf("smollm2", { chat_template });
    await expect(textOf(tokenizer)).rejects.toEqual(failure("FORMAT", message));
  });

  test("has room to scan the earlier messages for each one, as Gemma 4's does", async () => {
    const scan = "{% for j in range(loop.index0 - 1, -1, -1) %}{% if not n.found %}{% endif %}{% endfor %}";
    const template = `{% set n = namespace(found=true) %}{% for m in messages %}${scan}{{ m.content }}{% endfor %}`;
    const tokenizer = await tokenizerOf("smollm2");
    const tokens = await tokenizer.encodeChat(Array(800).fill(user("a")), { template });
    expect(tokenizer.decode(tokens)).toBe("a".repeat(800));
  });

  test("has room for a long conversation", async () => {
    const messages = Array.from({ length: 2000 }, () => user("cat"));
    const tokens = await (await tokenizerOf("qwen3")).encodeChat(messages);
    expect(tokens.filter((token) => token === END)).toHaveLength(2000);
  });
});

test.each([
  ["cat", {}, /array of messages/],
  [[user("a"), { role: "user" }], {}, /message 1 must have a role and a content/],
  [[{ ...user("a"), id: 1n }], {}, /JSON/],
  [[], { variables: 1 }, /variables go in an object/],
  [[], { add_generation_prompt: true }, /no option "add_generation_prompt"/],
])("refuses bad arguments, case %#", async (messages, options, message) => {
  const tokenizer = await tokenizerOf("smollm2");
  await expect(tokenizer.encodeChat(messages as never, options as never)).rejects.toEqual(failure("ARGUMENT", message));
});
