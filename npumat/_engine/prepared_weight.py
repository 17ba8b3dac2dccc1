"""B resident on one device, in the form of each route that it has served."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from npumat._devices.connection import Connection
from npumat._devices.weight_handle import CLOSED
from npumat._engine.executable import Executable
from npumat._engine.forms import Form, Write, load_form
from npumat._engine.plan import Signature
from npumat._engine.resident import ResidentWeight
from npumat._engine.select import attempt
from npumat._errors import AbsentError
from npumat._ffi.handles import close_all
from npumat._lowering.batches import matrices, stack
from npumat._lowering.operand_types import Matrix, snapshot
from npumat._lowering.parts import OperandPart
from npumat._lowering.slicing import scale_type, with_float32_scales


class PreparedWeight(ResidentWeight):
    """The host keeps a copy of B only where the device's cannot give it back.

    There are no locks: threads that race load twice, and the spare copy is dropped.
    """

    __slots__ = (
        "_closed",
        "_each",
        "_forms",
        "_likely",
        "_repays",
        "_scale_type",
        "_unused",
        "_writable",
    )

    def __init__(
        self, connection: Connection, b: Matrix, likely: Signature, writable: bool = False
    ) -> None:
        """Load `b` for the `likely` product."""
        super().__init__(connection, b)
        self.plans, self._likely, self._closed, self._writable = {}, likely, False, writable
        #: By `weight_form`. Replaced whole, and never changed.
        self._forms: dict[str, Form] = {}
        #: The matrices of a batch that the device does not take whole. If so, `_forms` is empty.
        self._each: list[PreparedWeight] = []
        #: Whether no call has come yet. If the first needs another form, the likely one is freed.
        self._unused = False
        self._repays: bool | None = None
        self._scale_type = scale_type(b)
        if 0 in b.shape:
            connection.require_route(likely.request)
            self._forms = {"": Form([], None, snapshot(b))}
        else:
            try:
                attempt(lambda executable, *_: self.parts(executable), self, likely)
            except AbsentError:
                self.matrices()
        self.borrowed, self._unused = None, True

    @property
    def nbytes(self) -> int:
        return sum(form.nbytes for form in self._forms.values()) + sum(x.nbytes for x in self._each)

    def source(self) -> Matrix:
        if self.borrowed is not None:
            return super().source()
        for form in self._forms.values():
            return form.source()
        if not self._each:
            raise ValueError(CLOSED)
        return stack([each.source() for each in self._each], self.shape[:-2])

    def share_source(self, source: Callable[[], Matrix]) -> bool:
        """Give up the host's copy of B, which `source` gives too. Whether there was one."""
        shared = {
            name: form._replace(read=source, host=None)
            for name, form in self._forms.items()
            if form.read is None
        }
        self._keep(self._forms | shared)
        return bool(shared)

    def matrices(self) -> list[PreparedWeight]:
        if not self._each:
            each = ((matrix, self._likely) for matrix in matrices(self.source()))
            self._each = prepare_each(self.connection, each, self._writable)
            self._keep({})
        return self._each

    def repays_rounding(self, signature: Signature, a: Matrix | None) -> bool:
        if self._repays is None:  # once, so that B is loaded in one form
            self._repays = super().repays_rounding(signature, None)
        return self._repays

    def parts(self, executable: Executable) -> list[OperandPart]:
        form = self._forms.get(executable.weight_form)
        if form is None:
            self._check_whole(executable)
            form = load_form(self.connection, executable, self.source(), self._writable)
            self._keep(({} if self._unused else self._forms) | {executable.weight_form: form})
        self._unused = False
        return form.parts

    def check(self, executable: Executable) -> list[OperandPart]:
        if form := self._forms.get(executable.weight_form):
            return form.parts
        self._check_whole(executable)
        return self._agreed(executable, executable.encode_b(self.source()))

    def _check_whole(self, executable: Executable) -> None:
        if self._each or (self._likely.autotune and len(self.shape) > 2):
            raise AbsentError
        if len(self.shape) > 2:
            self.check_batch(executable)

    def column_step(self) -> int:
        steps = [part[0].column_step for form in self._forms.values() for part in form.parts]
        return max([1, *steps, *(each.column_step() for each in self._each[:1])])

    def writes(self, values: Matrix, axis: int, start: int) -> list[Write] | None:
        """As `Form.writes`, for all that it holds."""
        if scale_type(values) is not None and scale_type(values) != self._scale_type:
            if self._scale_type != "float32":
                return None
            values = with_float32_scales(values)
        found = [form.writes(values, axis, start) for form in self._forms.values()]
        if self._each:
            pairs = zip(self._each, matrices(values), strict=True)
            found = [each.writes(matrix, axis, start) for each, matrix in pairs]
        return None if None in found else [write for some in found for write in some or ()]

    def prefer(self, signature: Signature, executable: Executable) -> None:
        if executable.route.a != "terms":  # which the next A's values may rule out
            others = (other for other in self.plans[signature] if other is not executable)
            self.plans[signature] = [executable, *others]

    def keep_only(self, executables: list[Executable]) -> None:
        names = {executable.weight_form for executable in executables}
        if kept := {name: form for name, form in self._forms.items() if name in names}:
            self._keep(kept)

    def _keep(self, forms: dict[str, Form]) -> None:
        self._forms = forms
        if self._closed:  # by another thread, meanwhile
            self.close()

    def close(self) -> None:
        """Harmless when repeated, and a second call finishes one that a signal cut short."""
        self._closed = True
        close_all(part[0] for form in self._forms.values() for part in form.parts)
        close_all(self._each)
        self._forms, self._each = {}, []


def prepare_each(
    connection: Connection, weights: Iterable[tuple[Matrix, Signature]], writable: bool = False
) -> list[PreparedWeight]:
    """All of the weights on the device, each for its likely product; or none."""
    prepared: list[PreparedWeight] = []
    try:
        prepared.extend(PreparedWeight(connection, b, likely, writable) for b, likely in weights)
    except BaseException:
        close_all(prepared)
        raise
    return prepared
