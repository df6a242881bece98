"""Tables of medians, ranges and ratios."""

import statistics


def spread(values, digits):
    if not values:
        return ""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compare(ours, theirs, peer):
    """Each round is a dict of rows. An indented row is a part of the first, and gets no ratio."""
    print(f"\n{'median (range)':30}{'raygate':28}{peer:32}ratio")
    parts = sorted({row for each in ours + theirs for row in each if row.startswith(" ")})
    first, *others = (row for row in ours[0] if row not in parts)
    for row in [first, *parts, *others]:
        columns = [[each[row] for each in rounds if row in each] for rounds in (ours, theirs)]
        ratios = [] if row in parts else [a / b for a, b in zip(*columns, strict=True)]
        print(f"{row:30}{spread(columns[0], 1):28}{spread(columns[1], 1):32}{spread(ratios, 3)}")
