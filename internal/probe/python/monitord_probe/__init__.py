"""monitord's probe for PyTorch jobs. It records and triggers; monitord evaluates.

In the training process:
    hooks      patches torch and the trainers
    recorder   times each step's phases and waits
    device     times them on the accelerator, with events
    window     runs torch.profiler for a few steps
    identity   describes the rank
    stacks     describes a stall or an uncaught exception
    channel    starts the writer process and exchanges messages with it

In the writer process, which does all file I/O and does not import torch:
    writer     the main loop
    output     the rotated JSON-lines files
    trigger    decides when to request a profiler window
    process    inspects the training process from outside
"""
