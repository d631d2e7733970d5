"""One round of summing the ranks' gradients, for any framework (shim/distribute/gradients/reducer.c)."""

from __future__ import annotations

import array
from typing import Callable

from _hvdshim.native import FIELDS, SPARSE, c, ok


def name_gradients(first: int, names: list[str]) -> None:
    text = "\0".join(name.replace("\0", "?") for name in names)
    c.gradients_name(first, text.encode(errors="replace"), len(names))


class Round:
    """The adapter enters its gradients in `table`, and then calls `agree` and `finish`."""

    def __init__(self, gradients: int, in_backward: bool) -> None:
        # An HvdArray for each gradient: its address, count and type. Plain numbers are the fastest to fill.
        self.table = array.array("q", bytes(8 * FIELDS * gradients))
        ok(c.gradients_begin(gradients, in_backward))

    def agree(self, supply: Callable[[int, int, int], int], wants_another: bool = False) -> list[int]:
        """Settles which gradients exist. For one that is dense only on other ranks, `supply` gets the index,
        count and type, and returns the address of this rank's term. Returns the indices of the sparse ones,
        which the adapter sums by itself after `finish`."""
        table, sparse = self.table, []
        if ok(c.gradients_agree(table.buffer_info()[0], wants_another)):
            entries = zip(table[0::FIELDS], table[1::FIELDS], table[2::FIELDS])
            for index, (address, count, kind) in enumerate(entries):
                if kind == SPARSE:
                    sparse.append(index)
                elif count and not address:
                    table[index * FIELDS] = supply(index, count, kind)
        return sparse

    def finish(self) -> int:
        """Sums the dense gradients in place. Returns whether any rank wants another round."""
        return ok(c.gradients_finish(self.table.buffer_info()[0]))
