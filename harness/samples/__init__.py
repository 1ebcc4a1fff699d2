"""Test inputs as plain recipes, shared by the strategies, the checks and the conformance suite."""
