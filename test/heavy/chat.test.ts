import { openDevice } from "ggml-ts";
import { loadModel } from "ggml-ts/models";
import { expect, onTestFinished, test } from "vitest";
import { EXPECTED, user } from "../models/chat-support.js";
import { collect } from "../models/support.js";
import { SMOLLM2 } from "../support/hub.js";
import { needsModel } from "../support/skips.js";

test("SmolLM2 gives transformers' greedy replies, and computes each turn once", async (context) => {
  await needsModel(context, SMOLLM2);
  const device = await openDevice();
  onTestFinished(() => device.dispose());
  const model = await loadModel(device, SMOLLM2, { type: "f32" });
  const chat = model.createChat();
  let held = 0;
  for (const { text, prompt, reply, content } of EXPECTED.real) {
    const messages = [...chat.messages, user(text)];
    expect(await model.tokenizer.encodeChat(messages, { addGenerationPrompt: true })).toEqual(prompt);
    const generation = chat.send(text, { temperature: 0, maxTokens: 24 });
    expect(await collect(generation)).toEqual({ tokens: reply, text: content });
    expect(generation.summary.prefill.tokens).toBe(prompt.length - held);
    held = prompt.length + reply.length - 1;
  }
});

test("SmolLM2 gives the same reply with a q8_0 cache", async (context) => {
  await needsModel(context, SMOLLM2);
  const device = await openDevice();
  onTestFinished(() => device.dispose());
  const chat = (await loadModel(device, SMOLLM2)).createChat({ cacheType: "q8_0" });
  const [{ text, reply }] = EXPECTED.real;
  expect((await collect(chat.send(text, { temperature: 0, maxTokens: 24 }))).tokens).toEqual(reply);
});
