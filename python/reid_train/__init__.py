"""The PyTorch side of reid-engine: the CFD network, its training, and export to the engine's model file."""
