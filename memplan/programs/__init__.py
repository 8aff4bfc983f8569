"""Runs the user's own program, unmodified, in a process of its own.

This folder is the parent's side and never imports torch. `hooks` gets memplan into the program's interpreter, and
`inside/` is what then runs there.
"""
