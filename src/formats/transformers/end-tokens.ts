// The tokens that end generation though no setting names them. llama.cpp knows them by their spelling, and so do we.

/** These are control tokens whatever type a GGUF file gives them, since older converters gave them others. */
export const TURN_ENDS: ReadonlySet<string> = new Set([
  "<|endoftext|>",
  "<|end_of_text|>",
  "<|im_end|>",
  "<|eot_id|>",
  "<|eom_id|>",
  "<|end|>",
  "<end_of_turn>",
]);

const ENDS = [
  ...TURN_ENDS,
  ...["</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<|eot|>", "<turn|>", "<end_of_utterance>", "[e~["],
  ...["<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<|ifm|im_end|>"],
  "<｜end▁of▁sentence｜>",
];

/** Fill-in-the-middle tokens that end a file, by GGUF's name for their role. One token has each role. */
const FIM_ENDS = {
  fim_pad: ["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"],
  fim_rep: ["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"],
  fim_sep: ["<|file_sep|>", "<|plamo:file_separator|>"],
};

/** @param declared The token that a file names for a role, which then needs no guess. */
export function speltEnds(
  idOf: (spelling: string) => number | undefined,
  declared: (role: string) => number | undefined = (): undefined => undefined,
): number[] {
  const has = (...spellings: string[]): boolean => spellings.some((spelling) => idOf(spelling) !== undefined);
  // In the harmony format, a turn has several messages, and <|end|> closes only one of them.
  const isHarmony = has("<|call|>", "<|calls|>") && has("<|return|>", "<|flush|>");
  // Models with these tokens have </s> as an HTML tag.
  const hasHtml = has("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="');
  const ends = ENDS.filter((spelling) => !(isHarmony && spelling === "<|end|>") && !(hasHtml && spelling === "</s>"));
  const fim = Object.entries(FIM_ENDS).map(
    ([role, spellings]) => declared(role) ?? spellings.map(idOf).find((id) => id !== undefined),
  );
  return [...ends.map(idOf), ...fim].filter((id) => id !== undefined);
}
