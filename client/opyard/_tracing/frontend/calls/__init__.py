"""Calls, operators, attributes and items, whether they reach the user's code or a library."""
