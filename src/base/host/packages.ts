// Loads optional packages where no bundler can see it: they may be missing, and no bundle can hold a native addon.
import { isAbsolute } from "node:path";

/** Under --eval there is no main script, and the first argument is whatever the user typed. */
function mainScript(): string | undefined {
  const isEvaluated = process.execArgv.some((flag) => /^(-e|-p|--eval|--print)/.test(flag));
  return !isEvaluated && isAbsolute(process.argv[1] ?? "") ? process.argv[1] : undefined;
}

let paths: readonly string[] | undefined;

/**
 * The files from which packages are resolved, in order. This module's URL is not enough: a bundler may blank it or
 * freeze it at build time, and a linked copy of the library lies outside the project.
 */
export function resolvePaths(): readonly string[] {
  paths ??= [import.meta.url, mainScript()].filter((path) => path !== undefined);
  return paths;
}

/** A worker has no file of its own, so it resolves packages from its parent's. */
export function setResolvePaths(parents: readonly string[]): void {
  paths = parents;
}

/** Returns undefined if the package is not installed, and throws if it fails to load. */
export function requireIfInstalled<Package>(name: string): Package | undefined {
  // webpack follows a `createRequire` that is imported.
  const { createRequire } = process.getBuiltinModule("node:module");
  for (const path of resolvePaths()) {
    const load = createRequire(path);
    if (canResolve(load, name)) return load(name);
  }
  return undefined;
}

function canResolve(load: NodeJS.Require, name: string): boolean {
  try {
    load.resolve(name);
    return true;
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === "MODULE_NOT_FOUND") return false;
    throw error;
  }
}
