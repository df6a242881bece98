"""Tables of medians, ranges and ratios."""

import statistics


def spread(values):
    if not values:
        return ""
    median = statistics.median(values)
    digits = 0 if median >= 100 else 1 if median >= 10 else 2 if median >= 1 else 3
    return f"{median:.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compare(rounds):
    """Prints the first side against each other one, and returns `rounds`.

    Each side has a list of rounds, and each round is a dict of rows. An indented row is a part of the one above.
    """
    (name, ours), *peers = rounds.items()
    for peer, theirs in peers:
        print(f"\n{'median (range)':34}{name:28}{peer:32}ratio")
        for row in _rows(ours + theirs):
            columns = [[each[row] for each in side if row in each] for side in (ours, theirs)]
            ratios = [] if row.startswith(" ") else [a / b for a, b in zip(*columns, strict=False)]
            print(f"{row:34}{spread(columns[0]):28}{spread(columns[1]):32}{spread(ratios)}", flush=True)
    return rounds


def _rows(rounds):
    parts, whole = {}, None
    for row in (row for each in rounds for row in each):
        if row.startswith(" "):
            parts[whole].add(row)
        else:
            parts.setdefault(whole := row, set())
    return [row for whole in parts for row in [whole, *sorted(parts[whole])]]
