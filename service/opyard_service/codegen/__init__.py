"""From ops to loops to source: a `group` is lowered to a `nest`, whose `schedule` is rendered.

The CPU has `arrangement` and `c`, and a GPU has `tiling` and `cuda`. None of this needs a device.
"""
