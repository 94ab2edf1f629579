"""PyTorch's `build_ext`, with flags for single files, a core library and a record of the build."""

import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from setuptools import Extension
from torch.utils import cpp_extension

from build_support.cuda import NoCuda, Toolkit

FileFlags = Mapping[str, Sequence[str]]

BINDINGS = "python"  # This folder of csrc/ is the extension. All the others are the core library.
CORE = "libtorch_postops" + sysconfig.get_config_var("EXT_SUFFIX")
BESIDE_ITSELF = "@loader_path" if sys.platform == "darwin" else "$ORIGIN"


def build_command(file_flags: FileFlags, cuda: Toolkit | NoCuda) -> type:
    """The `build_ext` class. The files of `file_flags` are linked last, in that order."""
    # ninja is installed beside the interpreter, whose environment may not be activated.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])

    class Build(cpp_extension.BuildExtension):
        def finalize_options(self) -> None:
            super().finalize_options()
            # ninja does not track system headers, so each PyTorch gets its own objects.
            self.build_temp = os.path.join(self.build_temp, f"torch-{torch.__version__}")
            self.force = True

        def build_extension(self, extension: Extension) -> None:
            self.core = Path(self.get_ext_fullpath(extension.name)).with_name(CORE)
            compile_sources = self.compiler.compile
            add_flags = compile_together if self.use_ninja else compile_separately

            def compile_in_link_order(sources: list[str], **options: Any) -> list[str]:
                # The linker keeps the first copy of an inline function. That must never be one
                # that was compiled for a wider instruction set than its caller's.
                others = [path for path in sources if path not in file_flags]
                ordered = by_folder(others, Path("build", "folders")) + list(file_flags)
                objects = add_flags(compile_sources, ordered, file_flags, options)
                bindings = [path for path in objects if Path(path).stem == BINDINGS]
                self.link_core(extension, [path for path in objects if path not in bindings])
                return [*bindings, str(self.core), f"-Wl,-rpath,{BESIDE_ITSELF}"]

            with mock.patch.object(self.compiler, "compile", compile_in_link_order):
                super().build_extension(extension)

        def link_core(self, extension: Extension, objects: list[str]) -> None:
            if sys.platform == "darwin":  # Nothing can link a bundle, which is what Python loads.
                flags = ["-dynamiclib", f"-Wl,-install_name,@rpath/{CORE}"]
            else:
                flags = ["-shared", f"-Wl,-soname,{CORE}", "-Wl,--no-undefined"]
            self.core.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(
                [
                    *(*self.compiler.compiler_cxx, *objects, "-o", self.core),
                    *(*flags, *extension.extra_link_args),
                    *(f"-L{folder}" for folder in extension.library_dirs),
                    *(f"-l{name}" for name in extension.libraries if name != "torch_python"),
                ],
                check=True,
            )

        def run(self) -> None:
            super().run()
            library = Path(self.get_ext_fullpath(self.extensions[0].name))
            if library.parent != self.core.parent:  # It has been copied into the checkout.
                library.with_name(CORE).unlink(missing_ok=True)  # A process may be running it.
                shutil.copy(self.core, library.parent)
            write_record(library.with_name(CORE), cuda)

    return Build


def by_folder(sources: Sequence[str], build: Path) -> list[str]:
    """Each folder's C++ as one file, since parsing PyTorch's headers is most of a file's time."""
    units = []
    cpp = [Path(source).relative_to("csrc") for source in sources if source.endswith(".cpp")]
    by_parent = sorted(cpp, key=lambda path: (path.parent.parts, path.name))
    for folder, members in itertools.groupby(by_parent, key=lambda path: path.parent.parts):
        text = "".join(f'#include "{path}"\n' for path in members)
        unit = build / f"{'_'.join(folder)}.cpp"
        # Written anew, it would be compiled anew.
        if not unit.exists() or unit.read_text() != text:
            build.mkdir(parents=True, exist_ok=True)
            unit.write_text(text)
        units.append(os.path.relpath(unit))
    return units + [source for source in sources if not source.endswith(".cpp")]


def compile_together(
    compile_sources: Any, sources: list[str], file_flags: FileFlags, options: dict[str, Any]
) -> list[str]:
    """One parallel run, with the flags added to the ninja file that PyTorch writes."""

    def add_flags_and_run(build_directory: str, *args: Any, **kwargs: Any) -> None:
        path = Path(build_directory, "build.ninja")
        text = path.read_text()
        for source in sources:
            line_end = f"/{source}\n"
            if text.count(line_end) != 1 or "$post_cflags" not in text:
                raise RuntimeError(f"torch_postops: cannot set the flags of {source} in {path}")
            bindings = f"  description = {Path(source).name}\n"
            if source in file_flags:
                bindings += f"  post_cflags = $post_cflags {' '.join(file_flags[source])}\n"
            text = text.replace(line_end, line_end + bindings)
        path.write_text(text)
        # PyTorch would print every command. This prints a file's only if that fails.
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        environment = {"NINJA_STATUS": "  [%f/%t] "} | os.environ
        if subprocess.call(["ninja", *jobs], cwd=build_directory, env=environment) != 0:
            sys.exit("torch_postops: compiling failed; the compiler's message is above")

    with mock.patch.object(cpp_extension, "_run_ninja_build", add_flags_and_run):
        return compile_sources(sources, **options)


def compile_separately(
    compile_sources: Any, sources: list[str], file_flags: FileFlags, options: dict[str, Any]
) -> list[str]:
    """One file after another, for an offline machine that has PyTorch but no ninja."""
    common = options["extra_postargs"]
    objects = []
    for source in sources:
        flags = common | {"cxx": [*common["cxx"], *file_flags.get(source, ())]}
        objects += compile_sources([source], **(options | {"extra_postargs": flags}))
    return objects


def write_record(library: Path, cuda: Toolkit | NoCuda) -> None:
    """Writes what torch_postops/_extension/build_record.py reads before the library is loaded."""
    record = {
        "torch_version": str(torch.__version__),
        "torch_cuda_version": torch.version.cuda,
        "cuda_architectures": cuda.architectures if isinstance(cuda, Toolkit) else None,
        "why_no_cuda": cuda.reason if isinstance(cuda, NoCuda) else None,
        "digest": hashlib.sha256(library.read_bytes()).hexdigest()[:16],
    }
    # Named for the interpreter, as the library is: several can build in one checkout.
    path = library.with_name(f"_build.{sys.implementation.cache_tag}.json")
    path.write_text(json.dumps(record, indent=2) + "\n")
