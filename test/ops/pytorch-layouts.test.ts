// PyTorch's cases again, on frozen and strided inputs. Layouts change the kernels, which every thread count shares.
import { describeEachDevice } from "../support/each-device.js";
import { testAgainstPyTorch, WAYS } from "./pytorch-replay.js";

await describeEachDevice(
  (device) => testAgainstPyTorch(device, WAYS.slice(1)),
  ({ threads }) => threads === 1,
);
