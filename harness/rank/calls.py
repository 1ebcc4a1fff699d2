"""The rank's half of ``harness.run``."""

from harness.options import Options
from harness.rank.bodies import run_body
from harness.rank.runtime import Runtime
from harness.wire.messages import Update
from harness.wire.parcels import Parcel, pack


def call(
    runtime: Runtime,
    update: Update,
    seed: int,
    options: Options,
    function: Parcel,
    arguments: Parcel,
) -> Parcel:
    runtime.follow_driver(update, options)

    def call_and_pack() -> Parcel:  # a function, so that its references are gone afterwards
        with runtime.link.untimed_imports():
            fn = function.open()
            args, kwargs = arguments.open()
        runtime.begin_test(seed, options)
        with runtime.on_the_device(function.label):
            result = run_body(function.label, fn, runtime.world, *args, **kwargs)
        return pack(result, f"the result of {function.label}", "Return plain data or tensors.")

    packed = call_and_pack()
    runtime.end_test()
    runtime.check_for_leaks()
    return packed
