import { appendFileSync } from "node:fs";
import type { Reporter, TestModule } from "vitest/node";

/** The reason for each skip in a file, and what was skipped. Tests that `-t` leaves out of a fixed sample do not count. */
function* skipsIn(module: TestModule): Generator<[reason: string | undefined, name: string]> {
  const filter = module.project.globalConfig.testNamePattern;
  const tests = [...module.children.allTests()].filter(
    (test) => filter?.test(test.fullName.replaceAll(" > ", " ")) ?? true,
  );
  if (tests.length === 0) yield ["no test matched", "all"];
  for (const test of tests) {
    const result = test.result();
    if (result.state === "skipped") yield [result.note, test.fullName];
  }
  for (const suite of module.children.allSuites()) {
    if (suite.state() === "skipped" && suite.children.size === 0) yield [undefined, suite.fullName];
  }
}

/** Appends a line for each skip to the file that .ci/run names, and checks at its end. */
export const skipReporter: Reporter = {
  onTestRunEnd(modules) {
    const log = process.env.GGML_TS_SKIP_LOG;
    if (!log) return;
    for (const module of modules) {
      for (const [reason = "no reason given", name] of skipsIn(module)) {
        appendFileSync(log, `${reason} (${module.relativeModuleId} > ${name})\n`);
      }
    }
  },
};
