"""Select the export targets from the modules that training and validation steps call."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_trt.capture.dataflow import Dataflow
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.structural_copies import find_structural_copies
from lightning_trt.errors import LightningTRTError

ExportTargets = tuple[str, ...]

# After this many steps that call only a structural copy of a named module, the copy is selected.
_MAX_COPY_STEP_COUNT = 8


class TargetDiscovery:
    """Selects what evaluation calls for export, which may be a moving average or a teacher.

    `named_targets` are the paths in the user's `module=` argument.
    """

    def __init__(self, modules: Modules, named_targets: ExportTargets) -> None:
        self._modules = modules
        self._named_targets = named_targets
        self._named_copies = [find_structural_copies(modules, path) for path in named_targets]
        self._copy_step_count = 0
        # The outermost networks of the first validation step, and all modules that it called.
        self._validated_networks: ExportTargets | None = None
        self._validated_paths: set[str] = set()

    @property
    def candidate_paths(self) -> ExportTargets:
        """The modules that can be export targets. Empty if any module can."""
        return (*self._named_targets, *(path for paths in self._named_copies for path in paths))

    @property
    def has_validated(self) -> bool:
        return self._validated_networks is not None

    def select_called_targets(self, flows: Sequence[Dataflow]) -> ExportTargets | None:
        """Return the export targets among the outermost calls of one step."""
        networks = _list_networks(flows)
        if self._named_targets:
            return self._named_targets if set(self._named_targets) & set(networks) else None
        if "" in networks or len(networks) < 2:
            return ("",) if "" in networks else networks or None
        validated = [path for path in networks if path in self._validated_paths]
        for matches in (validated, list(filter(self._find_validated_copies, networks))):
            if len(matches) == 1:
                return tuple(matches)
        raise _make_ambiguity_error(networks)

    def select_trained_targets(self, flows: Sequence[Dataflow]) -> ExportTargets | None:
        """Like `select_called_targets`, but accept structural copies of the named targets."""
        targets = self.select_called_targets(flows)
        networks = _list_networks(flows)
        copies = [next((p for p in paths if p in networks), None) for paths in self._named_copies]
        if targets is not None or not copies or None in copies:
            return targets
        self._copy_step_count += 1
        parameters = (p for path in self._named_targets for p in self._modules[path].parameters())
        is_frozen = not any(parameter.requires_grad for parameter in parameters)
        is_certain = is_frozen or self._validated_paths.issuperset(self._named_targets)
        is_expired = self._copy_step_count >= _MAX_COPY_STEP_COUNT
        return tuple(filter(None, copies)) if is_certain or is_expired else None

    def record_validation(self, flows: Sequence[Dataflow]) -> None:
        self._validated_networks = _list_networks(flows)
        self._validated_paths = {frame.path for flow in flows for frame in flow.root.walk_frames()}

    def select_evaluated_targets(self, trained: ExportTargets | None) -> ExportTargets | None:
        """Return the export targets if they are known to differ from the `trained` modules."""
        if named := self._named_targets:
            is_different = trained != named if trained else self._validated_paths & set(named)
            return named if is_different else None
        if not trained or not self._validated_networks:
            return None
        if self._validated_paths & self._modules.get_subtrees(*trained).keys():
            return None
        copies = tuple(copy for path in trained for copy in self._find_validated_copies(path))
        if len(targets := copies or self._validated_networks) > 1:
            raise _make_ambiguity_error(targets)
        return targets

    def _find_validated_copies(self, path: str) -> list[str]:
        copies = find_structural_copies(self._modules, path)
        return [copy for copy in copies if copy in self._validated_paths]


def _list_networks(flows: Sequence[Dataflow]) -> ExportTargets:
    """Return the called modules with weights, except a named network's parts, like its encoder."""
    paths = dict.fromkeys(flow.root.path for flow in flows if flow.has_weights)
    return tuple(path for path in paths if not any(path.startswith(f"{x}.") for x in paths))


def _make_ambiguity_error(paths: ExportTargets) -> LightningTRTError:
    return LightningTRTError(
        f"The step calls several networks, {list(paths)}, and not the model's own `forward`, "
        f"so the export target is ambiguous. Pass `module={paths[0]!r}`, or "
        f"`module={list(paths)}` for all of them."
    )
