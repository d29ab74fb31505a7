// Trains with a checkpoint, and is killed after the given step, or while it is saving that step.
import { train } from "./noisy.mjs";

const { device, path, afterStep, whileSaving } = JSON.parse(process.argv[2]);
const kill = () => process.kill(process.pid, "SIGKILL");
const steps = [];

// An epoch has 7 steps, and its last batch has 3 items.
const history = await train(device, 110, () => ({
  epochs: 4,
  checkpoint: {
    path,
    everySteps: 3,
    user() {
      // Each file operation takes a turn of the event loop, and a save has dozens.
      const killIn = (turns) => (turns === 0 ? kill() : setImmediate(killIn, turns - 1));
      if (whileSaving !== undefined && steps.at(-1) === whileSaving) killIn(8);
    },
  },
  onStep({ step }) {
    steps.push(step);
    if (step === afterStep) kill();
  },
}));
console.log(JSON.stringify({ firstStep: steps[0], history: history.map(({ seconds, ...rest }) => rest) }));
