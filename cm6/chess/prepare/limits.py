"""The largest value of each whole number that preparing takes. All lie far above real use."""

from numbers import Real

from cm6.errors import UserError

LIMITS = {
    "max_states": 10**11,
    "max_slots": 10**15,
    "max_theory_slots": 10**15,
    "random_endgames": 10**8,
    "validation_states": 10**8,
    "workers": 512,
    "min_rating": 10**5,
    "max_rating": 10**5,
    "skip_plies": 10**5,
    "min_clock": 10**7,
    "games": 10**7,
    "seed": 2**63 - 1,
}


def within_limit(name: str, value: float) -> int:
    if not isinstance(value, Real) or not 0 <= value <= LIMITS[name] or value % 1:
        raise UserError(f"--{name.replace('_', '-')} must be a whole number from 0 to {LIMITS[name]:,}.")
    return int(value)


def check_limits(settings: object) -> None:
    """Check the fields of a frozen dataclass that have a limit, and make each an int: 5e5 is a float."""
    for name, value in vars(settings).items():
        if name in LIMITS and value is not None:
            object.__setattr__(settings, name, within_limit(name, value))
