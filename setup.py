"""The package layout. Metadata and dependencies are in pyproject.toml."""

from setuptools import find_packages, setup

# These sit at the top of the repository, where people look for them, and install inside the package.
TOP_LEVEL = {"diffusiongemma_jax.configs": "configs", "diffusiongemma_jax.launch": "launch"}

setup(
    packages=[*find_packages(include=["diffusiongemma_jax*"]), *TOP_LEVEL],
    package_dir={"diffusiongemma_jax": "diffusiongemma_jax", **TOP_LEVEL},
    package_data={"diffusiongemma_jax": ["py.typed", "studies/report.html"]},
)
