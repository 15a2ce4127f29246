"""Check that each launch writes only the arguments that torch infers it writes."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.checks.guarded_runs import GuardedFunction
from vkpass.compat.core import TRITON_MUTATION, no_dispatch_modes, storage_id
from vkpass.compat.triton_analysis import writes_known_to_torch
from vkpass.compat.triton_nodes import read_launch
from vkpass.kernels.pointer_writes import writes_unseen
from vkpass.results import Finding, Kind, Undecidable, not_checked
from vkpass.values.layouts import overlap
from vkpass.values.tensors import same_bits

_CONSEQUENCE = "so a compiled graph may delete the launch, or move reads past it"


class WriteAudit:
    """Collects findings over all launches and configs."""

    def __init__(self, checked: GuardedFunction) -> None:
        self._checked = checked
        self.findings: dict[Hashable, Finding] = {}
        self.trial = ""
        """The label of the current run, which the caller keeps up to date."""
        self.inferred: dict[str, dict[str, None]] = {}
        """For each kernel, the arguments that torch thinks it writes."""
        self.happened: dict[str, set[str]] = {}

    def launch(self, node_kwargs: Mapping[str, Any]) -> None:
        """Launch through the operator of `wrap_triton`, and see which arguments it writes."""
        launch = read_launch(node_kwargs)
        tensors = {k: v.detach() for k, v in launch.arguments.items() if isinstance(v, Tensor)}
        with no_dispatch_modes():
            copies = {name: t.clone() for name, t in tensors.items() if not t.is_cpu}
        with kernels.recorded_launches() as calls:
            TRITON_MUTATION(**node_kwargs)
        with no_dispatch_modes():  # the interpreter sees every store; a GPU shows only changes
            changed = {name for name, copy in copies.items() if not same_bits(copy, tensors[name])}
            try:
                inferred = writes_known_to_torch(node_kwargs)
            except Undecidable as error:
                self._keep(not_checked(f"{error}; it assumes that every argument is written"))
                return
            declared = [tensors[name] for name in inferred if name in tensors]
            written = {name for name in changed if not _overlaps(tensors[name], declared)}
        written.update(name for call in calls for name in call.written)
        self.inferred.setdefault(launch.name, {}).update(dict.fromkeys(inferred))
        self.happened.setdefault(launch.name, set()).update(written, changed)
        for name in sorted(written.difference(inferred)):
            self._refute(
                f"kernel {launch.name} writes argument {name}, but torch infers that it writes "
                f"{', '.join(inferred) or 'nothing'}, {_CONSEQUENCE}"
            )

    def check_stored_addresses(self, calls: Iterable[kernels.KernelCall]) -> bool:
        """Refute the launches that write through stored addresses. True if there are any."""
        unseen = [call for call in calls if call.written_elsewhere or writes_unseen(call)]
        for call in {call.name: call for call in reversed(unseen)}.values():
            targets = ", ".join(sorted(call.written_elsewhere)) or "memory"
            self._refute(
                f"kernel {call.name} writes {targets} through addresses that it holds as "
                f"integers. torch cannot see such writes, {_CONSEQUENCE}"
            )
        return bool(unseen)

    def notes(self) -> list[str]:
        notes = []
        for kernel, inferred in self.inferred.items():
            notes.append(f"torch infers that {kernel} writes {', '.join(inferred) or 'nothing'}")
            if idle := [name for name in inferred if name not in self.happened[kernel]]:
                notes[-1] += f"; no write to {', '.join(idle)} showed on these inputs"
        return notes

    def _refute(self, message: str) -> None:
        self._keep(self._checked.refutation(Kind.HIDDEN_WRITE, message, self.trial))

    def _keep(self, finding: Finding) -> None:
        self.findings.setdefault(finding.identity, finding)


def _overlaps(tensor: torch.Tensor, others: Iterable[Tensor]) -> bool:
    return any(storage_id(tensor) == storage_id(x) and overlap(tensor, x) for x in others)
