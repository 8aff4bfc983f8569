"""The kernel's guards on Linux. `entry` puts them together.

Files are protected by overlays in a mount namespace (`mounts`) or, where that is refused, by `landlock`. Under either,
a `seccomp` filter hands some system calls to the `supervisor`, which answers them in the kernel's place.
"""
