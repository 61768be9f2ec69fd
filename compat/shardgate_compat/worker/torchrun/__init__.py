"""Runs a plan on the ranks that torchrun gave, on one host or many.

Each of torchrun's processes has a worker. That of rank 0 runs the checks, and the others do as it says
(`running`), over a connection of their own (`channel`). For each launch every worker starts one fresh child,
and the children form the process group (`launcher`).
"""
