"""Package discovery: the two import packages live under different roots."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["megatron_fp4*"]) + find_packages("kernels"),
    package_dir={"megatron_fp4_kernels": "kernels/megatron_fp4_kernels"},
)
