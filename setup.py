"""The package layout. Metadata and dependencies are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["diffusiongemma_jax*"]), "diffusiongemma_jax.configs"],
    # The configs sit at the top of the repository, where people look for them, and install inside the package.
    package_dir={"diffusiongemma_jax": "diffusiongemma_jax", "diffusiongemma_jax.configs": "configs"},
    package_data={"diffusiongemma_jax": ["py.typed"]},
)
