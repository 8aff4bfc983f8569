"""What a run may spend. It counts work, not time, so a busy machine gets the same answer as a quiet one."""

from dataclasses import dataclass

# Each is about its cost in microseconds on one core of a server.
OPERATOR = 80.0
BEAT = 150.0
LOOP_TURN = 0.5
CONDITION = 1.5
HOST_ELEMENT = 0.002
INSTRUCTION = 1.8
OBJECT_SEEN = 4.0
SIMULATED_TURN = 0.5
SIMULATED_LINE = 0.04
DRAW = 0.8
CALL_IN_A_LOADER = 0.6
BYTE_OF_A_BATCH = 0.003

_A_SECOND = 1e6


@dataclass
class Work:
    allowed: float
    spent: float = 0.0

    @classmethod
    def of_seconds(cls, seconds: float) -> "Work":
        return cls(seconds * _A_SECOND)

    @property
    def left(self) -> float:
        return self.allowed - self.spent

    @property
    def share_spent(self) -> float:
        return self.spent / self.allowed
