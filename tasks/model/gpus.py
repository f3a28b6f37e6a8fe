"""The peaks and the memory of known GPUs, for MFU and for `plan`."""

PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
"""NVIDIA's dense bf16 peaks. The first name that is part of a device's own counts."""

MEMORY_GIB = {"H100 PCIe": 80, "H100 NVL": 93, "H200 NVL": 140, "H100": 80, "H200": 140, "A100": 80}
