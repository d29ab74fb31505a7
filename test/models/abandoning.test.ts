import { getEventListeners } from "node:events";
import { setImmediate } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { openDevice } from "ggml-ts";
import { type Generation, loadModel } from "ggml-ts/models";
import { afterAll, expect, test, vi } from "vitest";
import { saying, user } from "./chat-support.js";
import { collect, fixture } from "./support.js";

setFlagsFromString("--expose-gc");
const collectGarbage: () => void = runInNewContext("gc");

const device = await openDevice();
afterAll(() => device.dispose());
const model = await loadModel(device, fixture("llama-3"), { type: "f32" });
const { variableBytes: idleBytes } = device.stats;
const template = "{% for m in messages %}{{ m.content }};{% endfor %}";
const ABORTED = { code: "ABORTED" };

const next = (generation: Generation) => generation[Symbol.asyncIterator]().next();

/** What is held beyond the model, once the device has done the work that it has now. */
async function heldBytes(): Promise<number> {
  await device.runtime.enqueue(() => {});
  return device.stats.variableBytes - idleBytes;
}

test("an abort frees streams that nobody is reading", async () => {
  const controller = new AbortController();
  const streams = Array.from({ length: 12 }, () =>
    model.generate("The", { temperature: 0, signal: controller.signal }),
  );
  for (const stream of streams) await next(stream);
  expect(await heldBytes()).toBeGreaterThan(0);
  expect(getEventListeners(controller.signal, "abort")).toHaveLength(1);
  controller.abort();
  expect(await heldBytes()).toBe(0);
  for (const stream of streams) {
    expect(stream.summary).toMatchObject({ reason: "interrupted", generatedTokens: 1 });
    await expect(next(stream)).rejects.toMatchObject(ABORTED);
  }
  expect(await heldBytes()).toBe(0);
});

test("a stream that ends lets go of its signal", async () => {
  const { signal } = new AbortController();
  const stream = model.generate("The", { temperature: 0, maxTokens: 1, signal });
  await collect(stream);
  expect([stream.summary.reason, await heldBytes(), getEventListeners(signal, "abort")]).toEqual(["length", 0, []]);
});

test.each([0, 1, 2, 5, 20, undefined])("a chat goes on at once, if aborted %s ticks into a read", async (ticks) => {
  await using chat = model.createChat({ template });
  const controller = new AbortController();
  const reply = chat.send("a", { ...saying(model, "xyz"), signal: controller.signal });
  let content = (await next(reply)).value?.text;
  const pending = ticks === undefined ? undefined : next(reply).catch(() => undefined);
  for (let tick = 0; tick < (ticks ?? 0); tick++) await null;
  controller.abort();
  const { messages } = chat;
  const options = { temperature: 0, maxTokens: 4 };
  const following = await collect(chat.send("b", options));
  content += (await pending)?.value?.text ?? "";
  expect(messages).toEqual([user("a"), { role: "assistant", content }]);
  await using fresh = model.createChat({ template, messages });
  expect(following).toEqual(await collect(fresh.send("b", options)));
  await collect(reply).catch((error) => expect(error).toMatchObject(ABORTED));
  expect(chat.messages).toEqual(fresh.messages);
});

test("a session takes its next call as soon as the last is aborted", async () => {
  await using session = model.createSession();
  const expected = await session.feed([5, 6]);
  session.truncate(0);
  const controller = new AbortController();
  const aborted = session.feed(new Int32Array(50).fill(9), { signal: controller.signal }).catch((error) => error);
  controller.abort();
  expect(await session.feed([5, 6])).toEqual(expected);
  expect([await aborted, session.tokens]).toMatchObject([ABORTED, [5, 6]]);
});

test("dropped streams, sessions and chats are freed on collection, though their signal lives", async () => {
  const { signal } = new AbortController();
  const options = { temperature: 0, signal };
  const chat = model.createChat({ template });
  const chatBytes = await heldBytes();
  const kept = model.generate("The", options)[Symbol.asyncIterator]();
  await kept.next();
  await (async () => {
    await next(model.generate("The", options));
    await next(model.createSession().generate("The", options));
    await next(model.createChat({ template }).send("a", options));
    await next(chat.send("a", { ...saying(model, "xy"), signal }));
  })();
  expect(await heldBytes()).toBe(5 * chatBytes);
  await vi.waitFor(async () => {
    collectGarbage();
    await setImmediate();
    expect([await heldBytes(), chat.messages.length]).toEqual([2 * chatBytes, 2]);
  }, 30_000);
  expect((await kept.next()).done).toBe(false);
  await kept.return?.();
  await chat.dispose();
  expect([await heldBytes(), getEventListeners(signal, "abort")]).toEqual([0, []]);
});
