"""Convolution and pooling, with derivatives of any order and a C++ kernel for CPUs."""
