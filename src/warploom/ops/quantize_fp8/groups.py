"""A group is the columns of one row that share a scale."""

BLOCK = 128


def groups_per_row(granularity: str, width: int) -> int:
    return -(-width // BLOCK) if granularity == "block" else 1


def group_width(granularity: str, width: int) -> int:
    """The last group of a row may be narrower."""
    return BLOCK if granularity == "block" else width
