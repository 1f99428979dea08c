"""Real architectures with seeded synthetic weights.

Nothing is downloaded. Each model is built from its published configuration and filled with random
weights, which are then calibrated on synthetic data so that the network behaves numerically like a
trained one: activations of order 1, non-trivial normalisation layers, outputs that depend on the
input, and no chaotic growth of rounding errors. The predictions themselves mean nothing.

The weights depend on the name and the seed only, not on the batch or the size. Calibration runs in
floating point, so they are not bit-identical across machines or library versions: compute reference
outputs from the exported file.
"""
