// The enums of ggml-opt.h, with C's values.
export const GGML_OPT_LOSS_TYPE_MEAN = 0;
export const GGML_OPT_LOSS_TYPE_SUM = 1;
export const GGML_OPT_LOSS_TYPE_CROSS_ENTROPY = 2;
export const GGML_OPT_LOSS_TYPE_MEAN_SQUARED_ERROR = 3;

export const GGML_OPT_BUILD_TYPE_FORWARD = 10;
export const GGML_OPT_BUILD_TYPE_GRAD = 20;
export const GGML_OPT_BUILD_TYPE_OPT = 30;

export const GGML_OPT_OPTIMIZER_TYPE_ADAMW = 0;
export const GGML_OPT_OPTIMIZER_TYPE_SGD = 1;
export const GGML_OPT_OPTIMIZER_TYPE_COUNT = 2;
