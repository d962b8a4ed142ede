"""Finds the convolutions, norms, residuals and ReLUs that were written by hand, and fuses them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ocnn._fusion import AS_LINEAR, ChainOperands, StageOperands, run_chains
from ocnn._graphs.steps import Input, Reference, Step, Value
from ocnn._ops import MappedConv
from ocnn._runtime import Op

_CHAINS = Op("chains", run_chains)


@dataclass
class _Group:
    """Chains from `x` to the result of the last of its members."""

    x: Reference
    chains: list[ChainOperands]
    members: list[Step]

    @property
    def result(self) -> Value:
        return self.members[-1].results[0]

    @property
    def stages(self) -> list[StageOperands]:
        """Those of a group that is one plain row of stages."""
        return self.chains[0].main


def fused(steps: Sequence[Step], exposed: Collection[Value], loaded: Collection[int]) -> list[Step]:
    """The same work in fewer steps. No value that is `exposed` is fused away."""
    finder = _Finder(steps, exposed)
    groups = finder.joined(finder.with_residuals(finder.stages()), loaded)
    fused_steps = [
        Step(_CHAINS, (g.x, g.chains), {}, (g.result,), members=g.members) for g in groups
    ]
    fused_steps += finder.norms_with_relu({step for group in groups for step in group.members})
    # A fused step takes the place of its last member, by when all that it reads exists.
    absorbed = {member for step in fused_steps for member in step.members}
    replacing = {step.members[-1]: step for step in fused_steps}
    return [replacing.get(s, s) for s in steps if s in replacing or s not in absorbed]


class _Finder:
    def __init__(self, steps: Sequence[Step], exposed: Collection[Value]) -> None:
        self._steps, self._exposed = steps, exposed
        self._position = {step: position for position, step in enumerate(steps)}
        self._users: dict[Reference, list[Step]] = defaultdict(list)
        for step in steps:
            for reference in step.reads:
                self._users[reference].append(step)

    def stages(self) -> dict[Value, _Group]:
        """Each convolution with its norm and perhaps a ReLU, by its result."""
        found = {}
        for step in self._steps:
            conv = _convolution(step)
            if conv is None or (norm := self._movable_norm(step.results[0])) is None:
                continue
            members, operands = [step, norm], norm.args[1]
            before = self._steps[self._position[norm] - 1]
            if before.op.role == "count" and operands.training and self._is_private(before.reads):
                members.insert(1, before)
                operands = operands._replace(batches=before.reads[0])
            if relu := self._sole_user(norm.results[0], "relu"):
                members.append(relu)
            stage = StageOperands(conv, operands, relu is not None)
            group = _Group(step.args[0], [ChainOperands([stage])], members)
            found[group.result] = group
        return found

    def with_residuals(self, stages: dict[Value, _Group]) -> list[_Group]:
        """Makes a block of the stages on both sides of each sum that starts from one tensor."""
        blocks = []
        for step in self._steps:
            if step.op.role != "add" or step.kwargs or not len(step.reads) == len(step.args) == 2:
                continue
            a, b = step.args
            if block := self._block(step, a, b, stages) or self._block(step, b, a, stages):
                blocks.append(block)
        return sorted([*blocks, *stages.values()], key=lambda one: self._position[one.members[-1]])

    def joined(self, groups: list[_Group], loaded: Collection[int]) -> list[_Group]:
        """Joins each group to the one that feeds only it, unless it waits for a later input."""

        def last_input(group: _Group) -> int:
            read = (one for step in group.members for one in step.reads if isinstance(one, Input))
            return max((one.index for one in read if one.index in loaded), default=-1)

        by_result: dict[Reference, _Group] = {}
        for group in groups:
            before = by_result.get(group.x)
            if (
                before is not None
                and group.x not in self._exposed
                and set(self._users[group.x]) <= set(group.members)
                and last_input(group) <= last_input(before)
                and group.stages[0].norm.training == before.stages[0].norm.training
            ):
                del by_result[group.x]
                group = _Group(
                    before.x, before.chains + group.chains, before.members + group.members
                )
            by_result[group.result] = group
        return list(by_result.values())

    def norms_with_relu(self, taken: set[Step]) -> list[Step]:
        """Of the norms that follow no convolution, as in a block that activates first."""
        found = []
        for step in self._steps:
            if step.op.role != "norm" or step in taken or not self._is_movable(step):
                continue
            if relu := self._sole_user(step.results[0], "relu"):
                found.append(
                    Step(step.op, (*step.args, True), {}, relu.results, False, [step, relu])
                )
        return found

    def _block(
        self, total: Step, end: Value, other: Reference, stages: dict[Value, _Group]
    ) -> _Group | None:
        last, projection = (self._stage_to(one, stages) for one in (end, other))
        result = total.results[0]
        if last is None or last.stages[0].has_relu or _kind(end) != _kind(result):
            return None
        if isinstance(other, Value) and _kind(other) != _kind(result):
            return None
        main = [last]
        while main[0].x not in (other, projection and projection.x):
            if (earlier := self._stage_to(main[0].x, stages)) is None:
                return None
            main.insert(0, earlier)
        shortcut = [projection] if projection and main[0].x != other else []
        relu = self._sole_user(result, "relu")
        members = [step for group in main + shortcut for step in group.members]
        members = sorted([*members, total, *filter(None, [relu])], key=self._position.__getitem__)
        *leading, final = (stages.pop(group.result).stages[0] for group in main)
        chain = ChainOperands(
            [*leading, final._replace(has_relu=relu is not None)],
            [stages.pop(group.result).stages[0] for group in shortcut],
        )
        return _Group(main[0].x, [chain], members)

    def _stage_to(self, value: Reference, stages: dict[Value, _Group]) -> _Group | None:
        """The stage that gives this value, if nothing but the next step needs it."""
        is_passed_on = value not in self._exposed and len(self._users[value]) == 1
        return stages.get(value) if is_passed_on and isinstance(value, Value) else None

    def _sole_user(self, value: Value, role: str) -> Step | None:
        users = self._users[value]
        if value in self._exposed or len(users) != 1 or users[0].op.role != role:
            return None
        return users[0] if users[0].args[:1] == (value,) else None

    def _movable_norm(self, value: Value) -> Step | None:
        norm = self._sole_user(value, "norm")
        return (
            norm
            if norm and len(value.tail) == 1 and value.extent and self._is_movable(norm)
            else None
        )

    def _is_movable(self, norm: Step) -> bool:
        """Fusing may reorder norms, which matters if one is used twice."""
        return self._is_private([one for one in norm.args[1][2:4] if one is not None])

    def _is_private(self, references: Sequence[Reference]) -> bool:
        return all(len(self._users[one]) == 1 for one in references)


def _convolution(step: Step) -> MappedConv | None:
    if step.op.role == "conv" and not step.args[1].options.depthwise:
        return step.args[1]
    if step.op.role == "linear" and not step.kwargs:
        _, weights, bias, *_ = *step.args, None
        return MappedConv(weights, bias, None, AS_LINEAR)
    return None


def _kind(value: Value) -> tuple:
    return value.extent, value.tail, value.dtype
