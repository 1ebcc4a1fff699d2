"""The half that runs in the driver: it reads the ledger, recomputes results and writes reports."""
