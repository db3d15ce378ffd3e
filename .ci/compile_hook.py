"""Compiles the scheduler's hot modules with mypyc while a wheel is built, if that can be done.

Without a C compiler, or with ISSUE_SCHEDULER_PURE set, the same source is installed as it is. So
it is for an editable install, whose edits a compiled module would hide.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUILD = """
import sys
from mypyc.build import mypycify
from setuptools import setup

GROUP = "issue_spec.compiled"
options = ["--follow-imports=silent", "--ignore-missing-imports"]
modules = mypycify(options + sys.argv[1:], opt_level="1", debug_level="0", group_name=GROUP)
setup(name="c", packages=[], ext_modules=modules, script_args=["build_ext", "--build-lib=out"])
"""


class CompileHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self.scratch = Path(tempfile.mkdtemp())
        if version == "editable" or os.environ.get("ISSUE_SCHEDULER_PURE"):
            return
        root = Path(self.root)
        for package in "issue_spec", "issue_runtime", "issue_sim":
            shutil.copytree(root / package, self.scratch / package)
        modules = [
            str(path.relative_to(root))
            for pattern in self.config["modules"]
            for path in sorted(root.glob(pattern))
            if path.name != "__init__.py"
        ]
        command = [sys.executable, "-c", BUILD, *modules]
        done = subprocess.run(command, cwd=self.scratch, capture_output=True, text=True)
        if done.returncode:
            why = (done.stdout + done.stderr).strip().splitlines()[-5:]
            self.app.display_warning(
                "\n".join(["Not compiled, so pure Python is installed:", *why])
            )
            return
        built = self.scratch / "out"
        for path in built.rglob(f"*{EXTENSION_SUFFIXES[0]}"):
            build_data["force_include"][str(path)] = path.relative_to(built).as_posix()
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version, build_data, artifact_path):
        shutil.rmtree(self.scratch)
