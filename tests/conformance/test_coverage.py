"""The gate: a function of torch's that communicates has a reference and a row, or a reason."""

import re
import types

import pytest
import torch
import torch.distributed as dist

from harness import reference
from harness.conformance import apis, trial

# Checked by the row of their other end.
COMPANIONS = {
    "dist.recv": "dist.send",
    "dist.irecv": "dist.isend",
    "dist.recv_object_list": "dist.send_object_list",
    "ops.irecv": "ops.isend",
}
REASONS = {
    r"dist\.([gs]et_.*|is_.*|supports_complex|record_comm|register_.*)": "it does not communicate",
    r"dist\.((init|destroy)_process_group|init_device_mesh|rendezvous)": "it sets groups up",
    r"dist\.((new|split|shrink)_group|new_subgroups.*)": "it sets groups up",
    r"dist\.breakpoint": "it is a debugger, which only waits in a barrier",
    r"(ops|funcol)\.wait_tensors?": "it only ends a collective, as in every functional row",
    r"funcol\..*_(backward|setup_context)": "autograd calls it, in the gradient columns",
    r"funcol\..*_inplace": "Dynamo puts it in place of a dist call: an op, then a copy",
    r"funcol\.(allow_inflight_.*|backend_impl)": "it does not communicate",
}


def public_functions():
    for short, path in apis.NAMESPACES.items():
        module = apis.namespace(short)
        if path.startswith("torch.ops."):
            prefix = f"{path.rpartition('.')[2]}::"
            ops = (n for n in torch._C._dispatch_get_all_op_names() if n.startswith(prefix))
            names = [name.removeprefix(prefix) for name in ops]
        else:
            home = {"dist": "torch.distributed", "comm": "torch.nn.parallel.comm"}.get(short, path)
            names = [
                name
                for name, value in vars(module).items()
                if type(value) in (types.FunctionType, types.BuiltinFunctionType)
                and str(value.__module__).startswith(
                    (home, "torch._C") if short == "dist" else home
                )
            ]
        yield from (f"{short}.{name}" for name in names if not name.startswith("_"))


def uncovered():
    rows = {api.function for api in trial.APIS.values()}
    return [
        name
        for name in public_functions()
        if COMPANIONS.get(name, name) not in rows
        and not any(re.fullmatch(pattern, name) for pattern in REASONS)
    ]


def test_every_communicating_function_is_covered():
    assert uncovered() == []
    assert len(set(public_functions())) > 90


def test_the_gate_notices_a_new_function(monkeypatch):
    monkeypatch.setattr(dist, "all_shuffle", dist.all_reduce, raising=False)
    assert uncovered() == ["dist.all_shuffle"]


@pytest.mark.parametrize("namespace", ["dist", "nn", "ops", "autograd_ops", "comm"])
def test_references_carry_torchs_names(namespace):
    home = reference.comm if namespace == "comm" else reference
    covered = [*(api.function for api in trial.APIS.values()), *COMPANIONS]
    names = {name.partition(".")[2] for name in covered if name.startswith(f"{namespace}.")}
    assert names and names <= set(home.__all__)
