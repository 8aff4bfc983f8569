"""What the guard does inside each Python of the program. All of it must be valid in Python 3.8.

Under the kernel's guards on Linux that is little (`smoothing`, `answers`). Elsewhere `files` and `sockets` redirect
what Python itself can see.
"""
