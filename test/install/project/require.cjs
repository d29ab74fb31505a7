const { smoke } = require("./smoke.mjs");

const library = {
  ggml: require("ggml-ts"),
  blocks: require("ggml-ts/blocks"),
  compat: require("ggml-ts/compat"),
  gguf: require("ggml-ts/gguf"),
  models: require("ggml-ts/models"),
  train: require("ggml-ts/train"),
};
smoke(library, JSON.parse(process.argv[2])).then((report) => console.log(JSON.stringify(report)));
