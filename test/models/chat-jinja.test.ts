// Python's Jinja, a rule at a time. test/oracles/jinja_cases.py has the templates, and wrote what transformers gives.
import { readFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { compileTemplate } from "../../src/models/tokenizers/chat/jinja.js";

const { variables, groups } = JSON.parse(readFileSync(new URL("../fixtures/chat/jinja.json", import.meta.url), "utf8"));
const given = { tools: null, documents: null, add_generation_prompt: false, ...variables };

describe.each(Object.keys(groups))("%s", (group) => {
  test.each(Object.entries(groups[group]))("%j", (template, expected) => {
    const render = (): string => compileTemplate(template)({}, given).output.value;
    if (expected === null) expect(render).toThrow();
    else expect(render()).toBe(expected);
  });
});
