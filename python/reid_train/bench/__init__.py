"""`reid-train bench`: the engine and its peers, by turns."""
