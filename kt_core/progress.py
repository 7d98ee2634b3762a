"""How a stage tells its caller how far it has come."""

from collections.abc import Callable

# Called with the number of steps done and the number in all.
Progress = Callable[[int, int], None]
