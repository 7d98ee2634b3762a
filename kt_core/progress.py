"""How a stage tells its caller what it is doing."""

from collections.abc import Callable

# Called with the number of steps done and the number in all.
Progress = Callable[[int, int], None]
