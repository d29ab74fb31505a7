// `npm start` runs the demo, and `npm start -- ARGS` is `ggml-ts ARGS`.
if (process.argv.length === 2) process.argv.push("demo");
// npm runs scripts in the package's folder; relative paths are meant from where the user typed them.
if (process.env.INIT_CWD) process.chdir(process.env.INIT_CWD);
await import("../dist/cli/main.js");
