"""Narrows many suspects down to a few, with few tests."""

from collections.abc import Callable, Sequence


def smallest(suspects: Sequence[int], is_enough: Callable[[list[int]], bool]) -> list[int]:
    """Those that a set must have to be enough, as all of them together are. This is Junker's QuickXplain.

    >>> smallest(range(100), lambda some: {17, 60} <= set(some))
    [17, 60]
    """

    def needed(given: list[int], candidates: list[int], is_new: bool) -> list[int]:
        if is_new and is_enough(given):
            return []
        if len(candidates) < 2:
            return candidates
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        of_second = needed(given + first, second, is_new=True)
        return needed(given + of_second, first, is_new=bool(of_second)) + of_second

    return needed([], list(suspects), is_new=False)
