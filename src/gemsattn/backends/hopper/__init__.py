"""Gluon kernels for sm90: the results of the portable ones, faster."""
