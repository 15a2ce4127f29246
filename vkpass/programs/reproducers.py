"""Write a finding as a pytest file, which fails until the pass is fixed."""

import io
import os
import re
import sys
import textwrap
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vkpass.compat.custom_ops import home_in_torch
from vkpass.compat.inductor_config import changed_inductor_settings
from vkpass.ops.declarations import op_name
from vkpass.ops.effects import is_custom
from vkpass.programs.imports import Imports
from vkpass.programs.job import Job
from vkpass.programs.printing import literal, source
from vkpass.programs.probing import Symptom
from vkpass.programs.program import RESERVED, Program
from vkpass.programs.slots import operator_of
from vkpass.results import Finding
from vkpass.values.tensors import by_storage, whole_storage

INPUTS_FORMAT = {"format": "vkpass-inputs", "version": 1}
FORMAT_LINE = "# vkpass-reproducer, version 1"
MARK = "FILL IN"

_LARGEST_LITERAL = 64
_WIDTH = 100
_OWN_NAMES = {*RESERVED, "vkpass", "inputs", "config", "sys", "Path", "PASSES", "report"}


def write_reproducer(
    folder: Path, job: Job, program: Program, symptom: Symptom, finding: Finding
) -> tuple[Path, list[str]]:
    """Return the file, and the names that the user must fill in. An existing file is kept."""
    return Writer(folder, job, program).write(symptom, finding)


class Writer:
    """A subclass may replace the `libraries`, the `passes` and the `test`."""

    first_line = FORMAT_LINE

    def __init__(self, folder: Path, job: Job, program: Program) -> None:
        self._folder, self._job, self._program = folder, job, program
        self._imports = Imports(job.modules(), _OWN_NAMES)
        self.gaps: list[str] = []
        tensors = program.tensors
        shared = len(by_storage(tensors)) < len(tensors)
        self.saves_inputs = shared or any(len(_stored(t)) > _LARGEST_LITERAL for t in tensors)

    def write(self, symptom: Symptom, finding: Finding) -> tuple[Path, list[str]]:
        subject = f"{symptom.step[:60]}_{symptom.kind}"
        title = re.sub(r"\W+", "_", subject, flags=re.ASCII).strip("_").lower()
        text = self.text(title, f"{symptom.step}: [{symptom.kind}] {finding.message}")
        path = self._folder / f"test_{title}_{zlib.crc32(text.encode()):08x}.py"
        files = {path: text.encode()}
        if self.saves_inputs:
            saved = io.BytesIO()
            torch.save({**INPUTS_FORMAT, "inputs": self._program.tensors}, saved)
            files[path.with_suffix(".pt")] = saved.getvalue()
        self._folder.mkdir(parents=True, exist_ok=True)
        for target, data in reversed(files.items()):
            if not target.exists():  # the user may have filled it in
                temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
                temporary.write_bytes(data)
                temporary.replace(target)
        return path, self.gaps

    def text(self, title: str, summary: str) -> str:
        constants = "\n".join(self._constants())
        definitions = [source(self._program), self._inputs(), self.test(title)]
        notes = list(self._registrations())
        # The summary is a comment, since quotes in the user's text could end a docstring.
        header = textwrap.fill(summary, _WIDTH, initial_indent="# ", subsequent_indent="# ")
        header = "".join(c if c.isprintable() or c == "\n" else "?" for c in header)
        top = "\n\n".join(
            filter(None, [f"{self.first_line}\n{header}", *self._preamble(notes), constants])
        )
        return "\n\n\n".join(part.rstrip() for part in (top, *definitions)) + "\n"

    def _constants(self) -> Iterator[str]:
        if any(call.op.startswith("aten.") for call in self._program.calls):
            yield "aten = torch.ops.aten"
        yield from self.passes()

    def passes(self) -> Iterator[str]:
        spelt = [self._imports.spell(member.given) for member in self._job.passes]
        missing = [m.name for m, text in zip(self._job.passes, spelt, strict=True) if text is None]
        self.gaps += missing
        mark = f"  # {MARK}: {ascii(', '.join(missing))[1:-1]} cannot be imported by name"
        yield f"PASSES = [{', '.join(text or '...' for text in spelt)}]" + mark * bool(missing)

    def _registrations(self) -> Iterator[str]:
        """Import what the program calls, and yield a marked line for whatever has no import."""
        for call in self._program.calls:
            if ":" in call.op:
                module = sys.modules[call.op.partition(":")[0]]
                if self._imports.name_from(module, call.stem, exactly=True) is None:
                    self.gaps.append(call.stem)
                    yield f"{call.stem} = ...  # {MARK}: it cannot be imported by name"
            elif _needs_import(op := operator_of(call)) and not self._imports.register(op):
                home = f"torch.ops.{op.namespace}"
                self.gaps += [home] * (home not in self.gaps)
                yield f"# {MARK}: import or call what defines {home}"

    def _preamble(self, notes: list[str]) -> Iterator[str]:
        ops = {call.op.partition(".")[0] for call in self._program.calls}
        standard = [f"import {name}" for name in ("math", "operator") if name in ops]
        if "import operator" in standard and "operator." not in source(self._program):
            standard.remove("import operator")
        folders = self._imports.folders
        standard += ["import sys"] * bool(folders)
        standard += ["from pathlib import Path"] * bool(folders or self.saves_inputs)
        yield "\n".join(standard)
        yield "\n".join(self.libraries())
        paths = [f"sys.path.insert(0, {self._location(folder)})" for folder in folders]
        yield "\n".join([*paths, *self._imports.lines(), *dict.fromkeys(notes)])

    def libraries(self) -> list[str]:
        settings = ["from torch._inductor import config"] * bool(changed_inductor_settings())
        return ["import torch", "import vkpass", *settings]

    def _location(self, folder: Path) -> str:
        """Use a relative path if both folders are in one project, so that it can be moved."""
        relative = Path(os.path.relpath(folder, self._folder.resolve()))
        if relative.parts.count("..") >= len(self._folder.resolve().parts) - 2:
            return f"str(Path({str(folder)!r}))"
        return f"str(Path(__file__).resolve().parent / {relative.as_posix()!r})"

    def _inputs(self) -> str:
        if self.saves_inputs:
            load = 'torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)'
            return f'def inputs():\n    return {load}["inputs"]'
        lines = ["def inputs():"]
        for name, given in self._program.inputs.items():
            line = f"{name} = {_tensor_source(given.tensor)}"
            indents: dict[str, Any] = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
            lines.append(textwrap.fill(line, _WIDTH, break_on_hyphens=False, **indents))
        names = list(self._program.inputs)
        returned = ", ".join(names) + "," * (len(names) == 1) or "()"
        return "\n".join([*lines, f"    return {returned}"])

    def test(self, title: str) -> str:
        chosen = self._job.options_for(self._program)
        options = {name: value for name, value in chosen.keywords().items() if value}
        if chosen.stage.before_autograd:  # there the default depends on the inputs
            options["backward"] = chosen.backward
        arguments, incomplete = ["program", "inputs()", "PASSES"], []
        for name, value in options.items():
            known_gaps = len(self.gaps)
            arguments.append(f"{name}={self._option(name, value)}")
            if len(self.gaps) > known_gaps:
                incomplete.append(arguments[-1])
        # The fixed pass may rightly leave this program alone.
        arguments.append("allow_unchanged=True")
        call = f"    report = vkpass.verify({', '.join(arguments)})"
        if len(call) > _WIDTH:
            marked = (f"{a},{f'  # {MARK}' * (a in incomplete)}" for a in arguments)
            call = "\n        ".join(["    report = vkpass.verify(", *marked]) + "\n    )"
        elif incomplete:
            call += f"  # {MARK}"
        settings = changed_inductor_settings()
        decorator = [f"@config.patch({settings!r})"] * bool(settings)
        return "\n".join([*decorator, f"def test_{title}():", call, "    report.assert_ok()"])

    def _option(self, name: str, value: Any) -> str:
        if name == "stateful":
            return repr([op_name(op) for op in value])
        if name == "donated":
            return literal(list(value))
        if name == "references":
            return self._table({op_name(op): f for op, f in value.items()}, "the reference for")
        return self._table(value, "the state") if name == "state" else literal(value)

    def _table(self, objects: dict[str, Any], role: str) -> str:
        entries = []
        for key, value in objects.items():
            spelt = self._imports.spell(value)
            self.gaps += [f"{role} {key}"] * (spelt is None)
            entries.append(f"{key!r}: {spelt or '...'}")
        return "{" + ", ".join(entries) + "}"


def _needs_import(op: Any) -> bool:
    return is_custom(op) or (op is not None and home_in_torch(op) is not None)


def _stored(tensor: Tensor) -> Tensor:
    return whole_storage(tensor.detach(), tensor.dtype)


def _tensor_source(tensor: Tensor) -> str:
    data = tensor.detach()
    whole = data.numel() and len(_stored(data)) == data.numel()
    plain = whole and data.stride() == torch.empty(data.shape, device="meta").stride()
    keywords = f", dtype={data.dtype}" * (data.dtype not in (torch.float32, torch.bool))
    keywords += f", device={str(data.device)!r}" * (not data.is_cpu)
    values = data if plain else _stored(data)
    if values.numel() and not values.is_complex() and bool((values.double() == 1).all()):
        text = f"torch.ones({list(values.shape)}{keywords})"
    else:
        text = f"torch.tensor({literal(_shortest(values.tolist(), data.dtype))}{keywords})"
    if not plain:
        text += f".as_strided({list(data.shape)}, {list(data.stride())}, {data.storage_offset()})"
    if isinstance(tensor, torch.nn.Parameter):
        return f"torch.nn.Parameter({text}, requires_grad={tensor.requires_grad})"
    return text + ".requires_grad_()" * tensor.requires_grad


def _shortest(value: Any, dtype: torch.dtype) -> Any:
    """Round each float to the fewest digits that give the same bits."""
    if isinstance(value, list):
        return [_shortest(item, dtype) for item in value]
    if not isinstance(value, float):
        return value
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((r for r in rounded if torch.tensor(r, dtype=dtype).item() == value), value)
