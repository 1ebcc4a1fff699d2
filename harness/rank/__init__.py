"""Code that runs in the fork server or inside a rank. It may not import pytest or the driver."""
