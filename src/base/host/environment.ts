import { homedir, hostname } from "node:os";

/** An empty variable counts as unset. */
export function environmentVariable(name: string): string | undefined {
  return process.env[name] || undefined;
}

interface DenoPermissions {
  querySync(request: { name: "env"; variable: string }): { readonly state: string };
}

/** For a setting that a program can do without: Deno would stop to ask, or throw, unless reading it was allowed. */
export function environmentVariableIfAllowed(name: string): string | undefined {
  const permissions = (globalThis as { Deno?: { permissions: DenoPermissions } }).Deno?.permissions;
  const isAllowed = !permissions || permissions.querySync({ name: "env", variable: name }).state === "granted";
  return isAllowed ? environmentVariable(name) : undefined;
}

export function homeFolder(): string {
  return homedir();
}

/** Names this process, in characters that suit a file name. */
export function processTag(): string {
  return `${machineTag()}-${process.pid}`;
}

/** True only when that is certain: a process on another machine counts as running. */
export function hasProcessEnded(tag: string): boolean {
  const [machine, id] = tag.split("-");
  if (machine !== machineTag() || !/^[1-9]\d*$/.test(id)) return false;
  try {
    process.kill(Number(id), 0); // Signal 0 only asks.
    return false;
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === "ESRCH";
  }
}

function machineTag(): string {
  return hostname().replace(/\W/g, "_").slice(0, 64);
}
