"""torchtitan 0.3.0's trainer, with the one function that it calls and torch 2.13 lacks."""

import torch.distributed as dist
from torchtitan.train import main

if __name__ == "__main__":
    if not hasattr(dist, "set_timeout"):
        dist.set_timeout = dist.distributed_c10d._set_pg_timeout
    main()
