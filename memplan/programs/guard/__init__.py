"""Keeps a program from changing the user's files. It needs only the standard library.

`keeper` starts the program behind the kernel's guard (`mounts`) or, failing that, Python's (`in_python`). Either sends
its writes to a scratch folder (`layout`), which `thinning` keeps small, and from which `leftovers` takes what may stay.
"""
