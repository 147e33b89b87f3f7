"""`reid-train import`: other projects' checkpoints as the engine's model files (docs/checkpoints.md)."""
