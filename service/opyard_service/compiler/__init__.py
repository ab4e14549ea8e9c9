"""From a graph and its arguments' specs to a plan. No pass sees data or a device."""
