"""Seeded damage to JSON values and to bytes."""

import copy

_ODD = [None, True, False, 0, -1, 1, 0.5, 2**31, 2**63, 2**64 - 1, -(2**63), 1e308, "", " ", "\0", "\n\ndata: ", "한🦙"]
_ODD += ["<|im_end|>", "{{ 7 }}", "a" * 300, "#", "data:;base64,", "{", "[]", [], {}, [[]], [None], {"": {}}]
_SYNTAX = [
    b"\n",
    b"\r",
    b"\n\n",
    b"data:",
    b"event: error\n",
    b"[DONE]",
    b"\\ud800",
    b"\xff",
    b"\0",
    b'"',
    b"\\",
    b"{",
    b"[",
]


def _places(value):
    if isinstance(value, dict | list):
        for step in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, step
            yield from _places(value[step])


class Mutator:
    """It draws on the names and values of `samples`."""

    def __init__(self, chance, samples, names=("",)):
        self._chance = chance
        places = list(_places(samples))
        self._names = sorted({*names, *(step for _, step in places if isinstance(step, str))})
        self._values = [holder[step] for holder, step in places]

    def value(self, value):
        chance, value = self._chance, copy.deepcopy(value)
        for _ in range(chance.randint(1, 3)):
            holder, step = chance.choice(list(_places(value)) or [({}, "")])
            other, how = copy.deepcopy(chance.choice(chance.choice([_ODD, self._values]))), chance.randrange(4)
            if how == 0 and holder:
                del holder[step]
            elif how == 1:
                holder[step] = other
            elif isinstance(holder, dict):
                holder[chance.choice(self._names)] = other
            else:
                holder.insert(step, other if how == 2 else copy.deepcopy(holder[step]))
        return value

    def bytes(self, data):
        chance = self._chance
        for _ in range(chance.randint(1, 3)):
            start = chance.randrange(len(data) + 1)
            copied = data[chance.randrange(len(data) + 1) :][:40]
            new = chance.choice([b"", chance.randbytes(1), chance.randbytes(4), chance.choice(_SYNTAX), copied])
            data = data[:start] + new + data[start + chance.choice([0, 1, 1, len(new), 30]) :]
        return data

    def pieces(self, data):
        size = self._chance.choice([7, 100, 10**6])
        return [data[start : start + size] for start in range(0, len(data), size)]
