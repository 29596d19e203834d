"""Builds the native kernels on install. Everything else is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

kernels = runpy.run_path("kernels/build.py")
PREFIX = "localspec.backends.cpu.kernels_"


class BuildKernels(build_ext):
    """The kernels are plain shared libraries, with no Python in them."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def build_extension(self, ext: Extension) -> None:
        flags = kernels["native_flags"](ext.name.removeprefix(PREFIX))
        try:
            kernels["build_library"](Path(self.get_ext_fullpath(ext.name)), flags)
        except kernels["BuildError"] as error:
            raise CompileError(str(error)) from None


setup(
    ext_modules=[Extension(PREFIX + name, sources=[]) for name in kernels["instruction_sets"]()],
    cmdclass={"build_ext": BuildKernels},
)
