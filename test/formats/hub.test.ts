import { existsSync, mkdirSync, readdirSync, readFileSync, readlinkSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { type ErrorCode, openGguf, openModelFolder, openSafetensors } from "ggml-ts/gguf";
import { expect, test, vi } from "vitest";
import { COMMIT, etagOf, startHub } from "./mock-hub.js";
import { expectError, fixture, fixtureBytes, valuesIn } from "./support.js";

const FILES = {
  "config.json": Buffer.from('{"n":1}\n'),
  "unused.json": Buffer.from("{}"),
  "empty.txt": Buffer.alloc(0),
  "model.safetensors": fixtureBytes("sample.safetensors"),
  "some folder/model.gguf": fixtureBytes("sample.gguf"),
};
const NEWER = "b".repeat(40);

async function load(): Promise<unknown[]> {
  const folder = await openModelFolder("hf:owner/name");
  const hasTemplate = await folder.has("chat_template.jinja");
  const [config, weights] = await Promise.all([folder.json("config.json"), folder.weights()]);
  return [hasTemplate, config, await valuesIn(weights, "scalar")];
}
const LOADED = [false, { n: 1 }, [2.5]];
const config = async (address = "hf:owner/name") => (await openModelFolder(address)).json("config.json");

test.each([false, true])("fills Python's cache layout, and then needs no network (terse hub: %s)", async (isTerse) => {
  const hub = Object.assign(await startHub(FILES), { isTerse });
  expect(await load()).toEqual(LOADED);
  expect(readFileSync(join(hub.cache, "refs/main"), "utf8")).toBe(COMMIT);
  expect(readdirSync(join(hub.cache, ".no_exist", COMMIT))).toEqual(["chat_template.jinja"]);
  const names = ["config.json", "model.safetensors"] as const;
  const etags = names.map((name) => etagOf(name, FILES[name]));
  expect(readdirSync(join(hub.cache, "blobs"))).toEqual(etags.toSorted());
  const links = names.map((name) => readlinkSync(join(hub.cache, "snapshots", COMMIT, name)));
  expect(links).toEqual(etags.map((etag) => join("../../blobs", etag)));

  hub.requests.length = 0;
  expect(await load()).toEqual(LOADED);
  expect(hub.requests).toEqual([]);
});

test("a cache that records no absences serves offline, or with the hub unreachable", async () => {
  const hub = await startHub({});
  for (const folder of ["blobs", "refs", `snapshots/${COMMIT}`])
    mkdirSync(join(hub.cache, folder), { recursive: true });
  writeFileSync(join(hub.cache, "refs/main"), COMMIT);
  for (const name of ["config.json", "model.safetensors"] as const) {
    writeFileSync(join(hub.cache, "blobs", etagOf(name, FILES[name])), FILES[name]);
    symlinkSync(join("../../blobs", etagOf(name, FILES[name])), join(hub.cache, "snapshots", COMMIT, name));
  }
  hub.override = (response) => response.destroy();
  expect(await load()).toEqual(LOADED);
  hub.override = (response) => response.writeHead(429, { "retry-after": "120" }).end();
  expect(await load()).toEqual(LOADED);
  expect(existsSync(join(hub.cache, ".no_exist"))).toBe(false);

  hub.requests.length = 0;
  vi.stubEnv("HF_HUB_OFFLINE", "1");
  expect(await load()).toEqual(LOADED);
  await expectError(config("hf:owner/other"), "NOT_FOUND", /not in the cache.*HF_HUB_OFFLINE/);
  expect(hub.requests).toEqual([]);
});

test("has downloads nothing, and a file asked for twice at once is fetched once", async () => {
  const hub = await startHub(FILES);
  const folder = await openModelFolder("hf:owner/name");
  expect(await folder.has("model.safetensors")).toBe(true);
  expect(hub.requests.map(({ method }) => method)).toEqual(["HEAD"]);
  await Promise.all([folder.weights(), folder.weights()]);
  expect(hub.requests.filter(({ server }) => server === "storage")).toHaveLength(1);
  expect(await folder.text("empty.txt")).toBe("");
});

test("files, subfolders, shards and revisions", async () => {
  const sharded = readdirSync(fixture("sharded")).map((name) => [`v1.5/${name}`, fixtureBytes(`sharded/${name}`)]);
  const split = [1, 2, 3].map((i) => `split-0000${i}-of-00003.gguf`).map((name) => [name, fixtureBytes(name)]);
  const hub = await startHub(FILES);
  hub.commits.set(NEWER, Object.fromEntries([...sharded, ...split]));
  hub.branches.set("refs/pr/1", NEWER);
  expect((await openGguf("hf:owner/name/some folder/model.gguf")).tensors).toHaveLength(8);
  expect((await openGguf("hf:owner/name@refs/pr/1/split-00001-of-00003.gguf")).tensors).toHaveLength(8);
  expect((await openSafetensors(`hf:owner/name@${NEWER}/v1.5`)).tensors).toHaveLength(3);
  expect(readFileSync(join(hub.cache, "refs/refs/pr/1"), "utf8")).toBe(NEWER);
  expect((await openGguf("hf:owner/name")).tensors).toHaveLength(8);
});

test("a folder stays at its commit when the branch moves, but a newer file can still be opened", async () => {
  const hub = await startHub(FILES);
  await config();
  hub.commits.set(NEWER, { "unused.json": Buffer.from("[]"), "new.gguf": fixtureBytes("sample.gguf") });
  hub.branches.set("main", NEWER);
  const unused = async () => (await openModelFolder("hf:owner/name")).json("unused.json");
  await expectError(openGguf("hf:owner/name/typo.gguf"), "NOT_FOUND", /no such file at commit aaaaaaa/);
  expect(await unused()).toEqual({});
  expect((await openGguf("hf:owner/name/new.gguf")).tensors).toHaveLength(8);
  expect(await unused()).toEqual([]);
});

test.each(["variable", "file"])("the token, from a %s, goes to the hub and not to its storage", async (from) => {
  const hub = await startHub(FILES);
  writeFileSync(join(hub.home, "token"), "test_file\n");
  if (from === "variable") vi.stubEnv("HF_TOKEN", "test_variable");
  await load();
  const sent = new Set(hub.requests.map(({ server, token }) => `${server}: ${token}`));
  expect(sent).toEqual(new Set([`hub: Bearer test_${from}`, "storage: undefined"]));
});

test("HF_HUB_CACHE comes before HF_HOME, and that before XDG_CACHE_HOME", async () => {
  const { home } = await startHub(FILES);
  vi.stubEnv("XDG_CACHE_HOME", join(home, "xdg"));
  vi.stubEnv("HF_HUB_CACHE", join(home, "own"));
  for (const [variable, folder] of [
    ["HF_HUB_CACHE", "own"],
    ["HF_HOME", "hub"],
    ["XDG_CACHE_HOME", "xdg/huggingface/hub"],
  ]) {
    await config();
    expect(readdirSync(join(home, folder))).toEqual(["models--owner--name"]);
    vi.stubEnv(variable, undefined);
  }
});

test.each<[number, Record<string, string>, ErrorCode, RegExp]>([
  [401, { "x-error-code": "RepoNotFound" }, "NOT_FOUND", /no public model owner\/name; check the name/],
  [401, { "x-error-message": "Invalid username or password." }, "NOT_FOUND", /no public model owner\/name/],
  [401, { "x-error-message": "Invalid credentials in Authorization header" }, "NETWORK", /token is invalid/],
  [403, { "x-error-code": "GatedRepo", "x-error-message": "It awaits review" }, "NETWORK", /gated.*"It awaits review"/],
  [403, { "x-error-message": "Access to this resource is disabled." }, "NETWORK", /resource is disabled/],
  [403, { "x-error-code": "GatedRepo" }, "NETWORK", /gated; accept its terms/],
  [403, {}, "NETWORK", /HTTP 403.*denies access/],
  [404, { "x-error-code": "RevisionNotFound" }, "NOT_FOUND", /no branch, tag or commit main/],
  [404, {}, "NOT_FOUND", /no such model or file/],
  [429, { "retry-after": "120" }, "NETWORK", /too many requests; try again in 120 s/],
  [429, { ratelimit: '"api";r=7;t=290, "resolvers";r=0;t=250' }, "NETWORK", /try again in 250 s; with HF_TOKEN/],
  [
    503,
    { date: "Fri, 31 Dec 1999 23:50:00 GMT", "retry-after": "Fri, 31 Dec 1999 23:59:00 GMT" },
    "NETWORK",
    /in 540 s/,
  ],
  [200, {}, "NETWORK", /does not answer as a Hugging Face hub/],
  [200, { "x-repo-commit": "../x", etag: "a", "content-length": "1" }, "NETWORK", /does not answer as/],
  [200, { "x-repo-commit": COMMIT, etag: "../x", "content-length": "1" }, "NETWORK", /does not answer as/],
  [302, { location: "/again" }, "NETWORK", /redirects over 10 times/],
])("HTTP %d with %j gets one error, and writes nothing", async (status, headers, code, message) => {
  const hub = await startHub(FILES);
  hub.override = (response) => response.writeHead(status, headers).end();
  await expectError(config(), code, message);
  expect(readdirSync(hub.home)).toEqual([]);
});

test("a rate limit is waited out, and the wait can be aborted", async () => {
  const hub = await startHub(FILES);
  hub.override = (response) => {
    hub.override = undefined;
    response.writeHead(429, { ratelimit: '"resolvers";r=0;t=0' }).end();
  };
  expect(await config()).toEqual({ n: 1 });

  const controller = new AbortController();
  vi.stubEnv("HF_HUB_DOWNLOAD_TIMEOUT", "9000");
  hub.override = (response) =>
    response.writeHead(429, { "retry-after": "3600" }).end(() => setTimeout(() => controller.abort(), 50));
  const folder = await openModelFolder("hf:owner/name", { signal: controller.signal });
  await expectError(folder.json("unused.json"), "ABORTED", /aborted/);
});

test("a failing hub is tried four times", async () => {
  const hub = await startHub(FILES);
  hub.override = (response) => response.writeHead(503).end();
  await expectError(config(), "NETWORK", /HTTP 503.*try again later/);
  expect(hub.requests).toHaveLength(4);
});

test("a large file keeps the hub's hash where only storage gives its size", async () => {
  Object.assign(await startHub(FILES), { omitsSizes: true });
  expect(await load()).toEqual(LOADED);
});

test("Python's older variables count, and so does its switch for sending no token", async () => {
  const hub = await startHub(FILES);
  vi.stubEnv("HUGGING_FACE_HUB_TOKEN", "test_older");
  vi.stubEnv("HUGGINGFACE_HUB_CACHE", "$HF_HOME/older");
  await config();
  expect(hub.requests[0].token).toBe("Bearer test_older");
  expect(readdirSync(join(hub.home, "older"))).toEqual(["models--owner--name"]);

  hub.requests.length = 0;
  vi.stubEnv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  await load();
  expect(new Set(hub.requests.map(({ token }) => token))).toEqual(new Set([undefined]));
  vi.stubEnv("TRANSFORMERS_OFFLINE", "1");
  await expectError(config("hf:owner/other"), "NOT_FOUND", /not in the cache/);
});

test("bad names and settings are refused without a request", async () => {
  const hub = await startHub(FILES);
  const names = [
    "",
    "gpt2",
    "../name",
    "owner/..",
    "a--b/c",
    "a b/c",
    "owner/name@",
    "owner/name@..",
    "owner/name/../x",
  ];
  for (const name of [...names, "owner/name@a%2F..%2F..", "owner/name/a\\b", "owner/name//x"]) {
    await expectError(openModelFolder(`hf:${name}`), "ARGUMENT", /not a valid hub address/);
  }
  await expectError((await openModelFolder("hf:owner/name")).has("../x"), "ARGUMENT", /no name for a file/);
  vi.stubEnv("HF_TOKEN", "two\nlines");
  await expectError(config(), "ARGUMENT", /^the Hugging Face token has characters/);
  vi.stubEnv("HF_ENDPOINT", "nonsense");
  await expectError(config(), "ARGUMENT", /HF_ENDPOINT/);
  expect(hub.requests).toEqual([]);
});
