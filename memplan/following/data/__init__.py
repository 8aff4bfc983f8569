"""Knows which batch a loader gives at each position, so that turns can be left out without missing a large one."""
