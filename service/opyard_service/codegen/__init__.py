"""From ops to loops to source: `group`, then `nest`, then `schedule`, then a renderer.

Only the renderers, `c` and `cuda`, know a device, and none of this needs one.
"""
