"""Compiled CPU code for small models made of the common layers.

In such a model the arithmetic of a step takes less time than PyTorch's calls around it, and those
hold the interpreter's lock. Here a client's whole visit is one call, which holds no lock.
"""
