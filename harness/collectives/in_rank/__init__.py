"""The half that runs in a rank: it sees each call, posts it to the ledger and follows its work."""
