"""Leaves out turns of a loop, once the program's own arithmetic shows them to repeat turns that were run."""
