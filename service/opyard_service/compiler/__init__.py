"""From a graph and its arguments' specs to a plan. One file a pass; none sees data or a device."""
