import { appendFileSync } from "node:fs";
import type { Reporter } from "vitest/node";

/** Appends a line to a file for each skipped test: the reason, and then the test. */
export function skipReporter(path: string): Reporter {
  return {
    onTestRunEnd(modules) {
      for (const module of modules) {
        const log = (reason: string | undefined, name: string) =>
          appendFileSync(path, `${reason ?? "no reason given"} (${module.relativeModuleId} > ${name})\n`);
        for (const test of module.children.allTests()) {
          const result = test.result();
          if (result.state === "skipped") log(result.note, test.fullName);
        }
        // A skipped suite with nothing declared in it has no test to show for it.
        for (const suite of module.children.allSuites()) {
          if (suite.state() === "skipped" && suite.children.size === 0) log(undefined, suite.fullName);
        }
      }
    },
  };
}
