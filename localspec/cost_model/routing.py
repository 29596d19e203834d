"""Records which experts a real model chooses, as the engine answers prompts on the CPU."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from localspec.backends.cpu.device import CpuDevice
from localspec.backends.device import LoadProgress, Stopwatch
from localspec.backends.placement import Placement, plan
from localspec.cost_model.expert_cache import RoutedPass
from localspec.cost_model.expert_stalls import experts_of
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.batch import Batch
from localspec.program.operands import Ring
from localspec.program.recorder import PassKind, Program


class RoutingRecorder(CpuDevice):
    """For one slot. The target's programs also save their routes, which are read after each pass."""

    passes: list[RoutedPass]
    verify: Program

    def load(self, placement: Placement, progress: LoadProgress) -> None:
        self.passes, [self.verify] = [], (each for each in placement.programs if each.verifies)
        if not (layers := experts_of(self.verify)):
            raise LocalspecError("--experts needs a mixture of experts, and this model is not one.")
        self._first, weights = layers[0], {op.down.source for op in layers}
        self._tokens = next(op.tokens for op in self.verify.ops if isinstance(op, ops.Embed))
        own = [each for each in placement.programs if any(op.down.source in weights for op in experts_of(each))]
        self._routes = Ring.of("routes", max(each.max_rows for each in own), len(layers) * self._first.route_width)
        self._saving = {each: replace(each, ops=tuple(self._saving_routes(each))) for each in own}
        programs = [self._saving.get(each, each) for each in placement.programs]
        super().load(plan(programs, placement.capacities, self.split_options), progress)

    def run(self, program: Program, batch: Batch) -> Stopwatch:
        stopwatch, [span] = super().run(self._saving.get(program, program), batch), batch.spans
        if program in self._saving:
            saved = np.concatenate(self.read_many(self._routes.regions(0, span.position + span.rows, span.rows)))
            routes = saved.reshape(span.rows, -1, self._first.route_width).swapaxes(0, 1)
            routes = routes[: len(experts_of(program)), :, : self._first.experts]
            chosen = np.argsort(-routes, kind="stable")[..., : self._first.used]
            tokens = self.read(self._tokens, span.position, span.rows)
            self.passes.append(RoutedPass(program.kind is PassKind.DECODE, tokens, chosen))
        return stopwatch

    def _saving_routes(self, program: Program) -> Iterator[ops.Op]:
        column = 0
        for op in program.ops:
            yield op
            if isinstance(op, ops.Experts):
                yield ops.SaveHidden(op.routes, None, self._routes, column)
                column += op.route_width
