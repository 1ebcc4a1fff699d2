"""What makes the simulator appear as CUDA: ``torch.cuda``, autocast, backward and compile."""
