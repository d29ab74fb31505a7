export const SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";
