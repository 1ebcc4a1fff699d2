"""Of Apex's norms, only the function in ``fused_layer_norm`` is offered."""


def __getattr__(name: str) -> None:
    if "Fused" not in name:
        raise AttributeError(name)
    raise ImportError(
        f"the apex that simcuda offers has no {name}. Use torch's LayerNorm or RMSNorm, or install "
        "Apex, which needs no compiled extensions here."
    )
