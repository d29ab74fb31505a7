// The architectures that are known, built in or registered, by their names in each format.
import { checkOptions, refuseArgument } from "../base/checks.js";
import { GgmlError } from "../base/errors.js";
import { show } from "../base/values.js";
import type { Architecture, Checkpoint, Config, Name } from "./architecture.js";
import { BUILT_IN } from "./architectures/index.js";

/** @internal */
export type Task = keyof Architecture;
/** @internal */
export type Build<Network> = (checkpoint: Checkpoint) => Promise<Network>;
type Builder<T extends Task> = NonNullable<Architecture[T]>;

const TASK_USAGE: Readonly<Record<Task, string>> = {
  language: 'generate text (loadModel, or "ggml-ts run")',
  embedding: 'embed text (loadEmbeddingModel, or "ggml-ts embed")',
  textClassification:
    'rerank or classify texts (loadReranker or loadTextClassifier, or "ggml-ts rerank" or "classify")',
  tokenClassification: 'classify tokens (loadTokenClassifier, or "ggml-ts classify-tokens")',
  speech: 'transcribe speech (loadSpeechModel, or "ggml-ts transcribe")',
};
const TASKS = Object.keys(TASK_USAGE) as Task[];

interface Entry {
  readonly names: readonly [transformers: string, gguf: string];
  readonly task: Task;
  readonly builder: () => Promise<Builder<Task>>;
  readonly otherGgufName?: (config: Config) => string | undefined;
}

/** The first entry that fits is used. */
const entries: Entry[] = BUILT_IN.map(([type, ggufName, task, builder, otherGgufName]) => ({
  otherGgufName,
  names: [type, ggufName],
  task,
  builder,
}));

/**
 * Registers an architecture for the models whose `model_type` in config.json, or `general.architecture` in GGUF, is
 * `name`. It replaces any of that name for the same task, even one that a later release builds in.
 * @example registerArchitecture("olmo", { language: olmo });
 */
export function registerArchitecture(name: Name, architecture: Architecture): void {
  const names = typeof name === "string" ? ([name, name] as const) : name;
  if (!Array.isArray(names) || names.length !== 2 || names.some((each) => typeof each !== "string" || each === "")) {
    throw new GgmlError("ARGUMENT", `registerArchitecture takes a name first, not ${show(name)}`);
  }
  const builders = Object.entries(checkOptions(architecture, TASKS)) as [Task, Builder<Task>][];
  if (builders.length === 0 || builders.some(([, build]) => typeof build !== "function")) {
    throw new GgmlError("ARGUMENT", `an architecture has a function for one or more of ${TASKS.join(", ")}`);
  }
  for (const [task, build] of builders) {
    entries.unshift({ names: [names[0], names[1]], task, builder: async (): Promise<Builder<Task>> => build });
  }
}

/** @internal The jobs that a model of this name can do. */
export function tasksOf(name: string, isGguf: boolean): Task[] {
  return TASKS.filter((task) => entryFor(name, isGguf, task));
}

/** @internal The names of all models that can do a job, or any job. */
export function knownNames(isGguf: boolean, task?: Task): string[] {
  const fitting = entries.filter((entry) => task === undefined || entry.task === task);
  return [...new Set(fitting.map(({ names }) => names[isGguf ? 1 : 0]))].sort();
}

/** @internal */
export async function builderFor<T extends Task>(
  name: string,
  isGguf: boolean,
  task: T,
  config?: Config,
): Promise<{ readonly build: Builder<T>; readonly ggufName: string }> {
  const entry = entryFor(name, isGguf, task);
  if (entry) return { build: (await entry.builder()) as Builder<T>, ggufName: ggufNameIn(entry, config) };
  const uses = tasksOf(name, isGguf).map((other) => TASK_USAGE[other]);
  const problem = uses.length > 0 ? `can only ${uses.join(" or ")}` : "is not known; add it with registerArchitecture";
  const known = knownNames(isGguf, task).map(show).join(", ");
  const kind = task.replace("Classification", " classification");
  throw new GgmlError("UNSUPPORTED", `the architecture ${show(name)} ${problem}. The ${kind} models are ${known}`);
}

/** @internal A language model's `general.architecture`, by which an adapter names it. */
export function ggufNameOf(name: string, config: Config): string {
  const entry = entryFor(name, config.isGguf, "language");
  return entry ? ggufNameIn(entry, config) : name;
}

function ggufNameIn({ names, otherGgufName }: Entry, config: Config | undefined): string {
  return (config?.isGguf === false ? otherGgufName?.(config) : undefined) ?? names[1];
}

function entryFor(name: string, isGguf: boolean, task: Task): Entry | undefined {
  return entries.find((entry) => entry.task === task && entry.names[isGguf ? 1 : 0] === name);
}

/** @internal Checks what an architecture gives to `checkpoint.load`. */
export function checkLoadOptions(options: Parameters<Checkpoint["load"]>[1] = {}): {
  readonly optionalPrefix: string;
  readonly ignore: readonly RegExp[] | undefined;
} {
  const { optionalPrefix = "", ignore } = checkOptions(options, ["optionalPrefix", "ignore"]);
  if (ignore !== undefined && !(Array.isArray(ignore) && ignore.every((each) => each instanceof RegExp))) {
    refuseArgument("ignore", "an array of regular expressions", ignore);
  }
  return { optionalPrefix, ignore };
}
