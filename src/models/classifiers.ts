// Reranking and classifying, of texts and of tokens. The scores are those of sentence-transformers' CrossEncoder and
// of transformers' pipelines.
import { checkChoice, checkInteger, checkOptions, refuseArgument } from "../base/checks.js";
import { isRecord, show } from "../base/values.js";
import type { ClassifierPipeline } from "../formats/transformers/sentence-transformers.js";
import { type Device, GgmlError } from "../index.js";
import type { FileSource } from "../tensor-files.js";
import type { ClassifierNetwork } from "./architecture.js";
import { type BatchOptions, Encoder, type EncoderInput, type LoadedEncoder, mapInTurns } from "./encoder.js";
import { AGGREGATIONS, type Aggregation, type Entity, findEntities, mergeWindows, windowsOf } from "./entities.js";
import { LOAD_OPTIONS, type LoadedNetwork, type LoadNetworkOptions, loadNetwork } from "./load.js";
import { type Classifier, type ClassifierTask, classifierOf } from "./pipelines.js";
import type { Tokenizer } from "./tokenizers/tokenizer.js";

type LoadedClassifier = LoadedEncoder<ClassifierNetwork, ClassifierPipeline>;

/** How logits become scores. With `"none"` they are the scores. */
export type Scoring = "softmax" | "sigmoid" | "none";

/**
 * Loads a cross-encoder, which scores how well a document answers a query.
 * @example const reranker = await loadReranker(await openDevice(), "hf:cross-encoder/ms-marco-MiniLM-L6-v2");
 */
export function loadReranker(device: Device, source: FileSource, options: LoadNetworkOptions = {}): Promise<Reranker> {
  return loadClassifier(device, source, "textClassification", options, (loaded) => new Reranker(loaded));
}

/**
 * Loads a model that labels a text or a pair of texts, such as by sentiment or entailment.
 * @example const classifier = await loadTextClassifier(await openDevice(), "./sentiment");
 */
export function loadTextClassifier(
  device: Device,
  source: FileSource,
  options: LoadNetworkOptions = {},
): Promise<TextClassifier> {
  return loadClassifier(device, source, "textClassification", options, (loaded) => new TextClassifier(loaded));
}

/**
 * Loads a model that labels each token of a text, such as for named entities.
 * @example const tagger = await loadTokenClassifier(await openDevice(), "hf:dslim/bert-base-NER");
 */
export function loadTokenClassifier(
  device: Device,
  source: FileSource,
  options: LoadNetworkOptions = {},
): Promise<TokenClassifier> {
  return loadClassifier(device, source, "tokenClassification", options, (loaded) => new TokenClassifier(loaded));
}

async function loadClassifier<Model extends { dispose(): Promise<void> }>(
  device: Device,
  source: FileSource,
  task: ClassifierTask,
  options: LoadNetworkOptions,
  assemble: (loaded: LoadedClassifier) => Model,
): Promise<Model> {
  return loadNetwork(
    device,
    source,
    task,
    checkOptions(options, LOAD_OPTIONS),
    async (files) => ({ tokenizer: await files.tokenizer() }),
    (loaded: LoadedNetwork<Classifier> & { tokenizer: Tokenizer }) =>
      assemble({ ...loaded, pipeline: loaded.network.pipeline }),
    (build, folder) => classifierOf(build, folder, task),
  );
}

/** @param rank How many of the tokens' axes the logits have. */
function encoderFor(loaded: LoadedClassifier, rank: 1 | 2): Encoder {
  const { network, architecture } = loaded;
  return new Encoder(loaded, (batch) => {
    const logits = network.logits(batch);
    const shape = [...batch.tokens.shape.slice(0, rank), network.labels.length];
    if (String(logits.shape) === String(shape)) return logits;
    const shapes = `must have the shape [${shape.join(", ")}], not [${logits.shape.join(", ")}]`;
    throw new GgmlError("SHAPE", `the logits of ${architecture} ${shapes}`);
  });
}

export interface RerankOptions extends BatchOptions {
  /** How many of the best documents to give. The default is all. */
  readonly topK?: number | null;
  /** The default is the model's own, or else the sigmoid. */
  readonly scoring?: "sigmoid" | "none" | null;
}

export interface RankedDocument {
  /** Where it is among the documents that were given. */
  readonly index: number;
  readonly score: number;
  readonly document: string;
}

/** Reads a query together with each document, and sorts the documents by relevance. */
export class Reranker {
  /** Such as `"bert"`. */
  readonly architecture: string;
  readonly tokenizer: Tokenizer;
  /** The most tokens that a query and a document can have together. */
  readonly maxContextLength: number;
  /** @internal */
  readonly encoder: Encoder;
  readonly #scoring: "sigmoid" | "none";

  /** @internal */
  constructor(loaded: LoadedClassifier) {
    const { labels } = loaded.network;
    if (labels.length !== 1) {
      const problem = `a reranker gives one score, but this model has ${labels.length} labels, such as ${show(labels[0])}`;
      throw new GgmlError("UNSUPPORTED", `${problem}; load it with loadTextClassifier, or "ggml-ts classify"`);
    }
    this.architecture = loaded.architecture;
    this.tokenizer = loaded.tokenizer;
    this.encoder = encoderFor(loaded, 1);
    this.maxContextLength = this.encoder.maxContextLength;
    this.#scoring = loaded.pipeline.rankScoring;
  }

  /**
   * The documents with their scores, best first. Equal scores keep their order.
   * @example const [best] = await reranker.rerank("Where is the cat?", ["It rains.", "The cat is on the mat."]);
   */
  async rerank(query: string, documents: readonly string[], options: RerankOptions = {}): Promise<RankedDocument[]> {
    const { encoder } = this;
    const checked = encoder.begin(options, ["topK", "scoring"]);
    const { topK, scoring = this.#scoring, truncate = false, signal } = checked;
    if (typeof query !== "string") refuseArgument("the query", "a string", query);
    if (!Array.isArray(documents)) refuseArgument("the documents", "an array of strings", documents);
    if (topK !== undefined) checkInteger("topK", topK, 0);
    checkChoice("scoring", scoring, ["sigmoid", "none"]);
    const texts: string[] = [...documents];
    const sequences = await mapInTurns(texts, signal, (textPair, i) => {
      const label = `the document at index ${i}`;
      if (typeof textPair !== "string") refuseArgument(label, "a string", textPair);
      return encoder.tokenize({ text: query, textPair }, `the query with ${label}`, truncate);
    });
    const logits = await encoder.run(sequences, checked);
    return texts
      .map((document, index) => ({ index, score: scoresOf(logits[index], scoring)[0], document }))
      .sort((a, b) => b.score - a.score)
      .slice(0, topK);
  }

  /** Frees the weights. */
  dispose(): Promise<void> {
    return this.encoder.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}

/** Two texts that are read together, such as a premise and a hypothesis. */
export interface TextPair {
  readonly text: string;
  readonly textPair: string;
}

export interface ClassifyOptions extends BatchOptions {
  /** The default follows `problem_type`: none for regression, sigmoid for multi-label or one label, else softmax. */
  readonly scoring?: Scoring | null;
}

export interface LabelScore {
  readonly label: string;
  readonly score: number;
}

/** Scores each of a fixed set of labels for a text. */
export class TextClassifier {
  /** Such as `"distilbert"`. */
  readonly architecture: string;
  readonly tokenizer: Tokenizer;
  readonly labels: readonly string[];
  /** The most tokens that a text, or a pair, can have. */
  readonly maxContextLength: number;
  /** @internal */
  readonly encoder: Encoder;
  readonly #scoring: Scoring;

  /** @internal */
  constructor(loaded: LoadedClassifier) {
    this.architecture = loaded.architecture;
    this.tokenizer = loaded.tokenizer;
    this.labels = loaded.network.labels;
    this.encoder = encoderFor(loaded, 1);
    this.maxContextLength = this.encoder.maxContextLength;
    const { problemType } = loaded.pipeline;
    const areIndependent = problemType === "multi_label_classification" || this.labels.length === 1;
    this.#scoring = problemType === "regression" ? "none" : areIndependent ? "sigmoid" : "softmax";
  }

  /**
   * Every label with its score, best first; or such a list for each of several texts, which are computed in batches.
   * @example const [{ label, score }] = await classifier.classify("A joy to watch.");
   */
  classify(text: string | TextPair, options?: ClassifyOptions): Promise<LabelScore[]>;
  classify(texts: readonly (string | TextPair)[], options?: ClassifyOptions): Promise<LabelScore[][]>;
  async classify(texts: unknown, options: ClassifyOptions = {}): Promise<LabelScore[] | LabelScore[][]> {
    if (!Array.isArray(texts)) return (await this.classify([texts as string], options))[0];
    const { encoder, labels } = this;
    const checked = encoder.begin(options, ["scoring"]);
    const { scoring = this.#scoring, truncate = false, signal } = checked;
    checkChoice("scoring", scoring, ["softmax", "sigmoid", "none"]);
    const sequences = await mapInTurns(texts, signal, (text, i) => {
      const label = `the text at index ${i}`;
      return encoder.tokenize(inputOf(text, label), label, truncate);
    });
    return mapInTurns(await encoder.run(sequences, checked), signal, (logits) =>
      scoresOf(logits, scoring)
        .map((score, i) => ({ label: labels[i], score }))
        .sort((a, b) => b.score - a.score),
    );
  }

  /** Frees the weights. */
  dispose(): Promise<void> {
    return this.encoder.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}

function inputOf(given: unknown, label: string): EncoderInput {
  if (typeof given === "string") return { text: given };
  const { text, textPair } = isRecord(given) ? given : ({} as Record<string, unknown>);
  if (typeof text === "string" && typeof textPair === "string") return { text, textPair };
  refuseArgument(label, "a string, or two as { text, textPair }", given);
}

export interface ClassifyTokensOptions extends BatchOptions {
  /** The default is `"simple"`. */
  readonly aggregation?: Aggregation | null;
  /** The labels that are left out of the result. The default is `["O"]`, for the tokens outside any entity. */
  readonly ignoreLabels?: readonly string[] | null;
  /** Reads a text that is longer than the context in windows, which overlap by this many tokens. */
  readonly stride?: number | null;
}

/** Labels each token of a text, and joins the tokens into entities. */
export class TokenClassifier {
  /** Such as `"bert"`. */
  readonly architecture: string;
  readonly tokenizer: Tokenizer;
  /** Those of tokens, such as `"B-PER"`. */
  readonly labels: readonly string[];
  /** The most tokens that are read at once. */
  readonly maxContextLength: number;
  /** @internal */
  readonly encoder: Encoder;

  /** @internal */
  constructor(loaded: LoadedClassifier) {
    this.architecture = loaded.architecture;
    this.tokenizer = loaded.tokenizer;
    this.labels = loaded.network.labels;
    this.encoder = encoderFor(loaded, 2);
    this.maxContextLength = this.encoder.maxContextLength;
  }

  /**
   * A text's entities, in order; or those of each of several texts, which are computed in batches.
   * @example for (const { label, text } of await tagger.classify("Ada lives in London.")) console.log(label, text);
   */
  classify(text: string, options?: ClassifyTokensOptions): Promise<Entity[]>;
  classify(texts: readonly string[], options?: ClassifyTokensOptions): Promise<Entity[][]>;
  async classify(texts: unknown, options: ClassifyTokensOptions = {}): Promise<Entity[] | Entity[][]> {
    if (!Array.isArray(texts)) return (await this.classify([texts as string], options))[0];
    const { encoder, labels, tokenizer, maxContextLength: limit } = this;
    const checked = encoder.begin(options, ["aggregation", "ignoreLabels", "stride"]);
    const { aggregation = "simple", ignoreLabels = ["O"], stride, truncate = false, signal, onProgress } = checked;
    checkChoice("aggregation", aggregation, AGGREGATIONS);
    if (!Array.isArray(ignoreLabels) || ignoreLabels.some((label) => typeof label !== "string")) {
      refuseArgument("ignoreLabels", "an array of strings", ignoreLabels);
    }
    const room = limit - tokenizer.encode("").length;
    if (stride !== undefined) checkInteger("stride", stride, 0, room - 1);
    if (stride !== undefined && truncate) throw new GgmlError("ARGUMENT", "give either stride or truncate, not both");

    const windows = await mapInTurns(texts, signal, (text, i) => {
      const label = `the text at index ${i}`;
      if (typeof text !== "string") refuseArgument(label, "a string", text);
      const length = truncate || stride !== undefined ? 0 : tokenizer.encodeWithin(text, limit, true)?.length;
      if (length === undefined || length > limit) throw encoder.tooLong(label, length, "pass a stride or truncate");
      return windowsOf(tokenizer, text, room, checked);
    });
    const all = windows.flat();
    const sequences = await mapInTurns(all, signal, ({ ids }) => encoder.sequenceOf(ids, "a text"));
    const countTexts = ({ texts: done }: { texts: number }): void =>
      onProgress?.({ texts: Math.floor((done * windows.length) / all.length), totalTexts: windows.length });
    const logits = await encoder.run(sequences, { signal, onProgress: countTexts });

    const found = await mapInTurns(all, signal, (window, w) => {
      const scores = window.tokens.map((_, i) => {
        const start = (window.first + i) * labels.length;
        return scoresOf(logits[w].subarray(start, start + labels.length), "softmax");
      });
      return findEntities(window, scores, labels, aggregation).filter(({ label }) => !ignoreLabels.includes(label));
    });
    let next = 0;
    return windows.map((own) => mergeWindows(own.map(() => found[next++])));
  }

  /** Frees the weights. */
  dispose(): Promise<void> {
    return this.encoder.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}

function scoresOf(logits: Float32Array, scoring: Scoring): number[] {
  if (scoring === "none") return [...logits];
  if (scoring === "sigmoid") return Array.from(logits, (logit) => 1 / (1 + Math.exp(-logit)));
  const largest = logits.reduce((a, b) => Math.max(a, b));
  const weights = Array.from(logits, (logit) => Math.exp(logit - largest));
  const total = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / total);
}
