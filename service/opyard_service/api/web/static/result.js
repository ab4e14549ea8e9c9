// The reply to a run.

import { code, h, muted, section, table } from "./dom.js";
import { pinned, seconds } from "./format.js";
import { valuesView } from "./values.js";

/** `random` are the inputs whose values the page made up. */
export function resultView({ op, devices, outputs, steps }, random, took) {
  const timed = steps?.map((step) => [
    code("\u00a0\u00a0".repeat(Number(step.depth ?? 0)) + step.ops.join(", ")),
    code(pinned(step.kernel, step.kernel_version)),
    step.workers ? `workers ${step.workers.join(", ")}` : step.device,
    seconds(step.seconds),
  ]);
  const result = section(
    "Result",
    h(
      "p.muted",
      { role: "status" },
      code(op),
      ` ran on ${devices.join(" and ")}. The round trip took ${seconds(took)}.`,
    ),
    outputs.map(valuesView),
    timed && [h("h3", null, "Steps"), table(["ops", "kernel", "device", "time"], timed)],
  );
  const why = "The same dtype and shape always get these values, and the curl line has them.";
  return [
    result,
    random.length > 0 && section("Random inputs", muted(why), random.map(valuesView)),
  ];
}
