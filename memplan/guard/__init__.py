"""Runs the user's code so that the machine and every service stay as they were.

`enclosure` is the parent's side. It starts a `keeper`, which sets up one of the guards (`linux/`, `macos`, or `python/`
alone), tries it on the `canary`, and only then starts the program. Writes go to a scratch folder (`layout`), and
connections to the `relay/`, which passes on reads alone. Afterwards `leftovers` picks out the little that may stay.

The keeper and all that it imports need only the standard library.
"""
