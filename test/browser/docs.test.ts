// The manual's examples that are pages.
import { symlinkSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { programsThatNeed } from "../docs/programs.js";
import { addFilesNamedIn, emptyProject } from "../docs/stand-ins.js";
import { launch, ROOT, serve } from "./support.js";

test.for(programsThatNeed("a browser"))("$title runs to its end, and writes", async ({ html = "" }) => {
  const root = emptyProject();
  symlinkSync(join(ROOT, "dist/browser"), join(root, "ggml-ts"), "junction");
  await addFilesNamedIn(html, root);
  const site = await serve({ root, routes: { "/": html.replace("</script>", "; globalThis.hasEnded = true;$&") } });
  onTestFinished(async () => void (await site.close()));
  const browser = await launch();
  onTestFinished(() => browser.close());

  const page = await browser.newPage();
  const failure = new Promise((_, reject) => page.on("pageerror", reject));
  await page.goto(site.url);
  await Promise.race([failure, page.waitForFunction("globalThis.hasEnded", undefined, { timeout: 120_000 })]);
  expect(await page.textContent("body")).not.toBe("");
});
