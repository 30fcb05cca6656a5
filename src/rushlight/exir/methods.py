"""A program's methods: exported programs by name."""

from torch.export import ExportedProgram

from rushlight.errors import ExportError

Programs = ExportedProgram | dict[str, ExportedProgram]


def by_method(programs: Programs) -> dict[str, ExportedProgram]:
    methods = programs if isinstance(programs, dict) else {"forward": programs}
    for name, program in methods.items():
        if not isinstance(name, str) or not isinstance(program, ExportedProgram):
            raise ExportError(
                f"Method {name!r} must have a string for its name and be the result of "
                f"torch.export.export, but is a {type(program).__name__}."
            )
    return dict(methods)
