"""A build hook that adds the repository's `bnfold` package to the wheel and the source distribution."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludePackageHook(BuildHookInterface):
    def initialize(self, version, build_data):
        project_directory = Path(self.root)
        if not (project_directory / "bnfold").is_dir():  # a source distribution already contains it
            build_data["force_include"][str(project_directory.parents[1] / "bnfold")] = "bnfold"
