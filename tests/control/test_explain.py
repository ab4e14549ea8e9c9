"""How the command line shows a plan that has a loop."""

import re

import numpy as np

import opyard
from support.native import new_op
from support.stores import command


def test_steps_are_indented_under_their_regions_and_guards_follow(server, unfused):
    def body(x):
        def step(y):
            return -opyard.cond(y.max() > 0, np.sin, np.cos, y)

        return np.tanh(opyard.while_loop(lambda y: y.min() < 0, step, x[3:]))

    op = new_op(unfused, body)
    for length in (7, 8):
        unfused.ops[op](np.ones(length, np.float32))
    text = command("explain", op, "float32[9]", "--no-fuse", "--url", server.url)
    assert re.findall(r"^( *(?:\d+\. \w+|\w+:$))", text, re.MULTILINE) == [
        "1. copy",
        "2. while_loop",
        "  condition:",
        "    3. min",
        "    4. less",
        "  body:",
        "    5. max",
        "    6. greater",
        "    7. cond",
        "      if_true:",
        "        8. sin",
        "      if_false:",
        "        9. cos",
        "    10. negative",
        "11. tanh",
    ]
    assert re.search(r"^guards: in0 is float32\[n0\]; .*n0 >= 5", text, re.MULTILINE)
