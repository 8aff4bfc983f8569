"""The relay, at which every connection that would leave a program ends. It runs in memplan's own process.

It makes a request itself if that only reads, along the same `route` as the program would have. All else is held back.
"""
