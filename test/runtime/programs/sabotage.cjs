// Preloaded into every thread of a child process, to break what SABOTAGE names.
const { writeSync } = require("node:fs");
const Module = require("node:module");
const { isMainThread, threadId } = require("node:worker_threads");

const kind = process.env.SABOTAGE;

/** Calls `action` in place of this thread's first kernel, on either engine. */
function interceptFirstKernel(action) {
  let isFirst = true;
  const intercept =
    (kernel) =>
    (...args) => {
      if (!isFirst) return kernel(...args);
      isFirst = false;
      return action();
    };
  const { Instance } = WebAssembly;
  WebAssembly.Instance = class {
    constructor(module, imports) {
      this.exports = { kernel: intercept(new Instance(module, imports).exports.kernel) };
    }
  };
  replaceKoffi((koffi) => ({ ...koffi, decode: (...args) => intercept(koffi.decode(...args)) }));
}

function replaceKoffi(replace) {
  const original = Module.prototype.require;
  Module.prototype.require = function (name) {
    return name === "koffi" ? replace(original.call(this, name)) : original.call(this, name);
  };
}

/** Wraps the system's functions: `wrap` takes a declaration, and a function that binds it in the real library. */
function replaceFunctions(wrap, overrides = () => ({})) {
  replaceKoffi((koffi) => {
    const load = (path) => ({ func: (declaration) => wrap(declaration, () => koffi.load(path).func(declaration)) });
    return { ...koffi, load, ...overrides(koffi) };
  });
}

/** Makes Linux pass for macOS, with these code-signing flags and no entitlements. Generated code really runs. */
function imitateMacOs(flags) {
  const libc = require("koffi").load(null);
  const mmap = libc.func("intptr_t mmap(intptr_t, size_t, int, int, int, long)");
  const clearCache =
    process.arch === "arm64" && require("koffi").load("libgcc_s.so.1").func("void __clear_cache(intptr_t, intptr_t)");
  const [MAP_ANON, LINUX_MAP_ANONYMOUS, CS_ENFORCEMENT] = [0x1000, 0x20, 0x1000];
  const functions = {
    sysctlbyname: () => -1,
    csops(_pid, operation, result) {
      if (operation === 0) result[0] = flags;
      return 0;
    },
    mmap: (address, size, protection, kind, ...rest) =>
      mmap(address, size, protection, kind & MAP_ANON ? kind - MAP_ANON + LINUX_MAP_ANONYMOUS : kind, ...rest),
    sys_icache_invalidate(address, size) {
      if (flags & CS_ENFORCEMENT) process.kill(process.pid, "SIGKILL");
      if (clearCache) clearCache(address, address + size);
    },
  };
  replaceFunctions((declaration) => functions[/(\w+)\(/.exec(declaration)[1]] ?? libc.func(declaration));
  Object.defineProperty(process, "platform", { value: "darwin" });
}

function fail(message) {
  throw new Error(message);
}

if (kind === "worker throws" && threadId === 1) interceptFirstKernel(() => fail("a sabotaged kernel"));
if (kind === "worker dies" && threadId === 1) interceptFirstKernel(() => process.exit());
if (kind === "workers cannot start" && !isMainThread) fail("no workers here");
if (kind === "no koffi") {
  const resolve = Module._resolveFilename;
  Module._resolveFilename = (name, ...rest) => resolve(name === "koffi" ? "absent-koffi" : name, ...rest);
}
if (kind === "other platform") Object.defineProperty(process, "platform", { value: "sunos" });
if (kind === "no executable pages") {
  const refuse = (declaration, bind) => {
    if (declaration.includes("mprotect")) return () => -1;
    return declaration.includes("VirtualProtect") ? () => 0 : bind();
  };
  replaceFunctions(refuse, (koffi) => ({ errno: () => koffi.os.errno.EACCES }));
}
if (kind === "macOS") imitateMacOs(0x22020203);
if (kind === "hardened macOS") imitateMacOs(0x22011311);
if (kind === "log throttling") {
  replaceFunctions((declaration, bind) => {
    const call = bind();
    if (!declaration.includes("SetThreadInformation")) return call;
    return (...args) => {
      const result = call(...args);
      writeSync(2, `${JSON.stringify({ thread: threadId, state: [...args[2]], result })}\n`);
      return result;
    };
  });
}
if (kind === "no features" || kind === "wrong results") {
  // The self-test is the first routine that is called, but for the feature probe on x86-64.
  let working = kind === "wrong results" && process.arch === "x64" ? 1 : 0;
  const muted =
    (routine) =>
    (...args) =>
      working-- > 0 ? routine(...args) : 0;
  replaceKoffi((koffi) => ({ ...koffi, decode: (...args) => muted(koffi.decode(...args)) }));
}
// Where the library is itself in a worker, that is thread 1.
if ((kind === "koffi loads slowly" && !isMainThread) || (kind === "koffi loads slowly when nested" && threadId > 1)) {
  replaceKoffi((koffi) => {
    new BroadcastChannel("loading").postMessage(undefined);
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 100);
    writeSync(1, '"loaded"');
    return koffi;
  });
}
