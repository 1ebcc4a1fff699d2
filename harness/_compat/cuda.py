"""Private parts of ``torch.cuda``."""

import torch


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()
