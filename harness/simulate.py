"""``python -m harness.simulate`` runs ``harness-sim``."""

from harness.cli.command import main

if __name__ == "__main__":
    main()
