"""How the simulator appears as ``torch.cuda``. Nothing here computes, and nothing judges.

torch's own Python code for ``torch.cuda`` stays in place wherever it can, and the simulator takes
the place of the C++ under it. So arguments, defaults and warnings are torch's, in each version.
"""
