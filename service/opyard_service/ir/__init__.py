"""Typed programs: their values and nodes, what ops say of their axes, and building them."""
