"""What each collective takes: the table from which calls are drawn and their inputs built."""

import difflib
from typing import Literal, NamedTuple

from harness import reference

OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")


class Form(NamedTuple):
    """The signature of one collective: which inputs and arguments it takes."""

    # A rank's input: one piece, a list with a piece for each member, one tensor that joins those,
    # a list with a piece for each of its routes, or nothing.
    takes: Literal["one", "each", "joined", "routed", "nothing"]
    reduces: bool = False
    root: Literal["", "src", "dst"] = ""
    # The ends on which the number of rows in a piece may depend.
    uneven: Literal["", "sender", "receiver", "both"] = ""
    routes: Literal["", "one", "many", "permutation"] = ""
    coalesced: bool = False  # a list of such inputs
    objects: bool = False


FORMS = {
    "all_reduce": Form("one", reduces=True),
    "reduce": Form("one", reduces=True, root="dst"),
    "broadcast": Form("one", root="src"),
    "all_gather": Form("one", uneven="sender"),
    "all_gather_into_tensor": Form("one"),
    "gather": Form("one", root="dst"),
    "gather_into_tensor": Form("one", root="dst"),
    "scatter": Form("each", root="src"),
    "reduce_scatter": Form("each", reduces=True, uneven="receiver"),
    "reduce_scatter_tensor": Form("joined", reduces=True),
    "all_to_all": Form("each", uneven="both"),
    "all_to_all_single": Form("joined", uneven="both"),
    "all_reduce_coalesced": Form("one", reduces=True, coalesced=True),
    "all_gather_coalesced": Form("one", coalesced=True),
    "all_gather_into_tensor_coalesced": Form("one", coalesced=True),
    "reduce_scatter_tensor_coalesced": Form("joined", reduces=True, coalesced=True),
    "send": Form("one", routes="one"),
    "batch_isend_irecv": Form("routed", routes="many"),
    "permute_tensor": Form("one", routes="permutation"),
    "barrier": Form("nothing"),
    "all_gather_object": Form("one", objects=True),
    "gather_object": Form("one", root="dst", objects=True),
    "broadcast_object_list": Form("one", root="src", coalesced=True, objects=True),
    "scatter_object_list": Form("each", root="src", objects=True),
    "send_object_list": Form("one", routes="one", coalesced=True, objects=True),
}


def canonical(collective: object) -> str:
    """The key in ``FORMS`` of a reference or its name. Variants share their plain form's."""
    name = getattr(collective, "__name__", collective)
    if isinstance(name, str) and name in reference.__all__:
        name = getattr(getattr(reference, name), "__name__", name)
        if (plain := name.removesuffix("_out").removesuffix("_")) in FORMS:
            return str(plain)
    close = difflib.get_close_matches(str(name), FORMS, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else f" Choose from {', '.join(FORMS)}."
    raise ValueError(f"there is no reference for a collective named {name!r}.{hint}")
