"""Child processes, in which everything that imports torch runs."""

from memplan.child.process import Child, ChildDiedError

__all__ = ["Child", "ChildDiedError"]
