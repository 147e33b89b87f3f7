"""The PyTorch side of reid-engine: its networks, their training, and export to the engine's model file.

Imports run down this list.

    cli, commands/, importing/, bench/     the command line
    fitting, options                       what its commands share
    training/                              batches, losses and the loop
    untrained, starting/                   a network's first values
    engine, reference                      a model file, run by the engine and by PyTorch
    reference_layers                       the PyTorch layer for each node
    file_kinds                             the files that commands write, recognised
    vit_file, export, checkpoint           networks to and from files
    network, cfd, backbone, vit            the networks
    datasets/, images                      pictures and their labels
    decode, opencv_resize                  the engine's pixels
    figures, metrics, domain_plot          drawn people, scores, and the t-SNE
    variant, files, signals, errors        what everything uses
"""

import sys

from ._moved import MovedModules

sys.meta_path.insert(0, MovedModules())
