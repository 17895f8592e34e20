"""Runs a fuzzer's parts: the device step, and the host's loop, queue and seeds."""
