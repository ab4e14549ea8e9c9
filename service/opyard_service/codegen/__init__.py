"""From ops to loops to source: `group`, then `nest`, then `schedule`, then a renderer.

Only the renderer knows a device, and none of this needs one.
"""
