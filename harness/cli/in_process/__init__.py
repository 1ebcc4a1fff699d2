"""The half that runs in each process under harness-sim, once that has imported torch."""
